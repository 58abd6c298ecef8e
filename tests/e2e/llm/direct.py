"""The reference: vLLM called directly. It runs under vLLM's Python, and reads its job on stdin."""

import json
import sys


def main():
    from vllm import LLM, SamplingParams

    job = json.load(sys.stdin)
    llm = LLM(**job["arguments"])
    if "max_tokens" in job:
        sampling = SamplingParams(temperature=0, max_tokens=job["max_tokens"])
        # One at a time, as the tests send them: a batch's shape can change the last bits.
        results = [
            (llm.generate if isinstance(prompt, str) else llm.chat)(prompt, sampling)[0].outputs[0]
            for prompt in job["prompts"]
        ]
        answer = [{"text": each.text, "token_ids": list(each.token_ids)} for each in results]
    else:
        answer = [result.outputs.embedding for result in llm.embed(job["prompts"])]
    print("RESULT", json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()

"""The baseline of llm_throughput.py: vLLM's AsyncLLM, streaming, with nothing in front of it.

It runs under vLLM's Python. The first line of stdin is the engine's arguments, and each later
one is a round, which it answers on stdout.
"""

import asyncio
import json
import sys
import time
import uuid


async def main():
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.sampling_params import RequestOutputKind
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.async_llm import AsyncLLM

    arguments = AsyncEngineArgs(**json.loads(input()))
    engine = AsyncLLM.from_engine_args(arguments, usage_context=UsageContext.OPENAI_API_SERVER)

    async def count_tokens(text, sampling):
        (prompt,) = await engine.renderer.render_cmpl_async([{"prompt": text}])
        parameters = SamplingParams(**sampling, output_kind=RequestOutputKind.DELTA)
        outputs = engine.generate(prompt, parameters, uuid.uuid4().hex)
        return sum([len(output.outputs[0].token_ids) async for output in outputs])

    while line := await asyncio.to_thread(sys.stdin.readline):
        prompts, sampling = json.loads(line)
        start = time.perf_counter()
        counts = await asyncio.gather(*(count_tokens(text, sampling) for text in prompts))
        print("RESULT", sum(counts) / (time.perf_counter() - start), flush=True)
    engine.shutdown()


if __name__ == "__main__":
    asyncio.run(main())

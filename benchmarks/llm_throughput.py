"""Tokens per second through clearspan, against `vllm serve` on the same model and arguments.

Both engines stay loaded and take turns, so a change in the machine's load falls on all paths
alike. Each ratio is the median of the rounds' own ratios. It exits 1 if that of the OpenAI API is
under 0.97.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from e2e.llm import support
from harness import Server, Stream, strings

TARGET = 0.97
BASELINE = "vllm serve"


def over_grpc(server, prompt, sampling):
    messages = json.dumps([{"role": "user", "content": prompt}])
    flags = ("stream", "return_num_output_tokens")
    with Stream(server) as stream:
        stream.send(
            "llm", support.inputs("", sampling, *flags, messages=strings([messages.encode()]))
        )
        return sum(message.outputs["num_output_tokens"][0] for message in stream.read_to_final())


def over_openai(client, prompt, sampling):
    body = {"model": "llm", "messages": [{"role": "user", "content": prompt}], **sampling}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        events = [json.loads(line[6:]) for line in response.iter_lines() if line[:7] == "data: {"]
    return events[-1]["usage"]["completion_tokens"]


def served_rate(count_tokens, server, prompts, sampling):
    with ThreadPoolExecutor(len(prompts)) as pool:
        start = time.perf_counter()
        tokens = sum(pool.map(lambda prompt: count_tokens(server, prompt, sampling), prompts))
        return tokens / (time.perf_counter() - start)


def measure(paths, options):
    prompts = [f"Story number {index}. Once upon a time" for index in range(options.streams)]
    sampling = support.greedy(options.tokens, ignore_eos=True)
    for run in paths.values():
        run(prompts, sampling | {"max_tokens": 8})  # to warm up
    names, rates = list(paths), {name: [] for name in paths}
    for round in range(options.rounds):
        first = round % len(names)
        for name in names[first:] + names[:first]:
            rates[name].append(paths[name](prompts, sampling))
    return rates


def report(rates):
    """Print each path's rate, and return its ratio to the baseline's."""
    print(f"{'path':10} {'tokens/s':>9} {'ratio':>10} {'std. error':>12}")
    medians = {}
    for name, own in rates.items():
        ratios = [rate / other for rate, other in zip(own, rates[BASELINE], strict=True)]
        medians[name] = statistics.median(ratios)
        # A median's standard error is about 1.25 times a mean's.
        error = 1.25 * statistics.stdev(ratios) / len(ratios) ** 0.5
        print(f"{name:10} {statistics.median(own):9.1f} {medians[name]:10.3f} {error:12.3f}")
    return medians


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=24, help="for each stream in a round")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument(
        "--model-json", type=Path, help="run this on the installed vLLM, not on .venv-vllm's"
    )
    options = parser.parse_args()
    if options.model_json:
        arguments, environment = json.loads(options.model_json.read_text()), None
        python, variables = Path(sys.executable), support.NO_TELEMETRY
    else:
        arguments = support.downloaded(support.TEXT_MODEL) | {"max_num_seqs": options.streams}
        environment = support.VLLM_ENVIRONMENT
        python, variables = environment / "bin" / "python", support.CPU_VARIABLES
    if not python.exists():
        sys.exit("run .ci/install/vllm.sh first")

    with tempfile.TemporaryDirectory() as directory:
        model = support.vllm_model("llm", arguments, environment=environment)
        server = Server(directory, [model], env=variables)
        try:
            if failed := support.wait_loaded(server):
                sys.exit(failed["llm"])
            with (
                support.vllm_serve(Path(directory), "llm", arguments, python, variables) as url,
                httpx.Client(base_url=url, timeout=600, trust_env=False) as theirs,
            ):
                paths = {
                    BASELINE: partial(served_rate, over_openai, theirs),
                    "openai": partial(served_rate, over_openai, server.http),
                    "grpc": partial(served_rate, over_grpc, server),
                }
                rates = measure(paths, options)
        finally:
            server.__exit__()
    sys.exit(report(rates)["openai"] < TARGET)


if __name__ == "__main__":
    main()

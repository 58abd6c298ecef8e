"""Tokens per second through clearspan, against vLLM's engine used directly.

Both engines stay loaded and take turns, so a change in the machine's load falls on all paths
alike. Each ratio is the median of the rounds' own ratios.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from e2e.llm import support
from harness import Server, Stream


def direct_rate(process, prompts, sampling):
    print(json.dumps([prompts, sampling]), file=process.stdin, flush=True)
    for line in process.stdout:
        if "RESULT " in line:
            return float(line.rpartition("RESULT ")[2])
    sys.exit("the direct engine has failed")


def over_grpc(server, prompt, sampling):
    with Stream(server) as stream:
        stream.send("llm", support.inputs(prompt, sampling, "stream", "return_num_output_tokens"))
        return sum(message.outputs["num_output_tokens"][0] for message in stream.read_to_final())


def over_openai(server, prompt, sampling):
    body = {"model": "llm", "prompt": prompt, "stream": True, **sampling}
    body["stream_options"] = {"include_usage": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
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
    print(f"{'path':8} {'tokens/s':>9} {'of direct':>10} {'range':>12}")
    for name, own in rates.items():
        ratios = [rate / direct for rate, direct in zip(own, rates["direct"], strict=True)]
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        print(
            f"{name:8} {statistics.median(own):9.1f} {statistics.median(ratios):10.3f} {spread:>12}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64, help="for each stream in a round")
    parser.add_argument("--rounds", type=int, default=9)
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
            with subprocess.Popen(
                [python, Path(__file__).with_name("llm_direct.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | variables,
                # A session of its own, as a worker has: Linux shares the cores out by session.
                start_new_session=True,
            ) as direct:
                print(json.dumps(arguments), file=direct.stdin, flush=True)
                paths = {
                    "direct": partial(direct_rate, direct),
                    "grpc": partial(served_rate, over_grpc, server),
                    "openai": partial(served_rate, over_openai, server),
                }
                rates = measure(paths, options)
                direct.communicate()
        finally:
            server.__exit__()
    report(rates)


if __name__ == "__main__":
    main()

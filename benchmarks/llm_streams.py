"""Chat chunks per second through one gateway core, from a stand-in engine as fast as a GPU.

The stand-in takes whole OpenAI requests, as a vLLM model does. At each step it sends one chunk of
vLLM's size to every stream, so each chunk is a write of its own. wrk reads the streams. The run
exits 1 if fewer than 20,000 chunks a second arrive, or if the gateway would need more than a core.
"""

import argparse
import re
import statistics
import sys
import time

import psutil
from loads import run, serving

from harness.openai_models import whole_request_model

TARGET = 20_000
CHUNK = (
    b'data: {"id":"chatcmpl-0123456789abcdef","object":"chat.completion.chunk",'
    b'"created":1700000000,"model":"llm","choices":[{"index":0,"delta":{"content":" token"},'
    b'"logprobs":null,"finish_reason":null,"token_ids":null}],"usage":null}\n\n'
)
ENGINE = """
import random, threading, time

def response(piece, parameters=None):
    tensor = pb_utils.Tensor("openai_response", np.array([piece], dtype=object))
    return pb_utils.InferenceResponse([tensor], parameters=parameters)

class TritonPythonModel:
    def initialize(self, args):
        self.left = {{}}
        threading.Thread(target=self.step_for_ever, daemon=True).start()

    def execute(self, requests):
        sender = requests[0].get_response_sender()
        sender.send(response({chunk}, {{"content_type": "text/event-stream"}}))
        self.left[sender] = random.randint(100, 400)

    def step_for_ever(self):
        due = time.monotonic()
        while True:
            for sender, left in list(self.left.items()):
                self.left[sender] -= 1
                if left and not sender.is_cancelled():
                    sender.send(response({chunk}))
                else:
                    del self.left[sender]
                    sender.send(response(b"data: [DONE]\\n\\n"), 1)
            due = max(due + {step_secs}, time.monotonic())
            time.sleep(max(0, due - time.monotonic()))
"""
UNITS = {"KB": 1 << 10, "MB": 1 << 20, "GB": 1 << 30}


def measure(server, streams, seconds):
    """Return the chunks that arrived each second, and the gateway's CPU seconds for each."""
    script = server.directory / "post.lua"
    body = '{"model": "llm", "stream": true, "messages": [{"role": "user", "content": "Hi"}]}'
    script.write_text(f"wrk.method = 'POST'\nwrk.body = '{body}'")
    url = f"http://{server.address['http']}/v1/chat/completions"
    gateway = psutil.Process(server.process.pid)
    cpu_before, start = sum(gateway.cpu_times()[:2]), time.perf_counter()
    report = run(
        "wrk", "-t1", f"-c{streams}", f"-d{seconds}", "--timeout=60", "-s", str(script), url
    )
    elapsed, cpu = time.perf_counter() - start, sum(gateway.cpu_times()[:2]) - cpu_before
    if "Non-2xx" in report or "Socket errors" in report:
        sys.exit(f"requests failed under load:\n{report}")
    amount, unit = re.findall(r"([\d.]+)([KMG]B) read", report)[0]
    # Response heads are under half a percent of the bytes, and are not taken off.
    chunks = float(amount) * UNITS[unit] / len(b"%x\r\n%b\r\n" % (len(CHUNK), CHUNK))
    return chunks / elapsed, cpu / chunks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--step-ms", type=float, default=10)
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    source = ENGINE.format(chunk=CHUNK, step_secs=options.step_ms / 1000)
    with serving(models=None, written=[whole_request_model("llm", source)]) as server:
        rounds = [measure(server, options.streams, options.seconds) for _ in range(options.rounds)]
    rate, cpu_secs = map(statistics.median, zip(*rounds, strict=True))
    print(f"{rate:,.0f} chunks a second, on {rate * cpu_secs:.0%} of the gateway's core")
    print(f"{cpu_secs * 1e6:.1f} microseconds of the gateway's CPU for each chunk")
    sys.exit(rate < TARGET or cpu_secs * TARGET > 1)


if __name__ == "__main__":
    main()

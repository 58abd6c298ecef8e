"""What the speed benchmarks share: servers, workloads, and native load generators on loopback.

A reply is checked for its value before timing, and a request that fails under load ends the run.
"""

import itertools
import json
import os
import re
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from traced_grpc import call_for

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from harness import Server, Stream, grpc_request, json_tensor  # noqa: E402
from harness.launch import server_command  # noqa: E402

TRITON = os.environ.get("PEER_CMD", str(HERE / "tritonserver"))
SMALL = (1, 16)
TURN_SECS = 0.1
EMBEDDINGS_EXAMPLE = HERE.parent / "examples/embeddings/models"
MINILM_WEIGHTS = EMBEDDINGS_EXAMPLE / "minilm/1/model.onnx"
# Linux forms the id of a process's CPU clock from the complement of its pid and these flags.
CPUCLOCK_FLAG_BITS, CPUCLOCK_SCHED = 3, 2


@dataclass(frozen=True)
class Workload:
    name: str
    protocol: str  # json, binary, grpc or stream
    model: str
    shape: tuple = SMALL
    clients: int = 32
    added: int = 1  # every output element is the input plus this
    responses: int = 1  # to each request
    headers: tuple = ()  # pairs, for JSON
    counts_in: str = ""  # a header whose value is a new number in each request
    is_traced: bool = False  # each gRPC call has a new traceparent
    has_long_numbers: bool = False  # random fractions, which take about 20 characters in JSON

    def sample(self):
        if self.has_long_numbers:
            return np.random.default_rng(0).random(self.shape, np.float32)
        return np.arange(np.prod(self.shape), dtype=np.float32).reshape(self.shape) % 251

    def path(self):
        return f"/v2/models/{self.model}/infer"

    def http_request(self):
        values = self.sample()
        if self.protocol == "json":
            return json.dumps({"inputs": [json_tensor("X", values)]}).encode(), dict(self.headers)
        tensor = {"name": "X", "datatype": "FP32", "shape": self.shape}
        tensor["parameters"] = {"binary_data_size": values.nbytes}
        head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
        return head + values.tobytes(), {"Inference-Header-Content-Length": str(len(head))}

    def check(self, server):
        expected = (self.sample() + self.added).tobytes()
        if self.protocol == "stream":
            with Stream(server) as stream:
                stream.send(self.model, {"X": self.sample()})
                got = [m.response.raw_output_contents[0] for m in stream.finish() if m.outputs]
        elif self.protocol == "grpc":
            request = grpc_request(self.model, {"X": self.sample()})
            got = list(server.stub.ModelInfer(request, timeout=30).raw_output_contents)
        else:
            body, headers = self.http_request()
            reply = server.http.post(self.path(), content=body, headers=headers)
            got = [reply.raise_for_status().content[-len(expected) :]]
            if self.protocol == "json":
                got = [np.array(reply.json()["outputs"][0]["data"], np.float32).tobytes()]
        if got != [expected] * self.responses:
            sys.exit(f"{self.name}: wrong reply")


HTTP_SMALL = Workload("http-small", "json", "echo")
HTTP_BATCHED = Workload("http-batched", "json", "batched", clients=64)
HTTP_LARGE = Workload("http-3MiB", "binary", "image", (3, 512, 512), clients=4)
HTTP_LARGE_JSON = Workload(
    "http-large-json",
    "json",
    "image",
    (3, 512, 512),
    clients=1,
    headers=(("accept-encoding", "identity"),),  # httpx would ask for gzip, and measure that too.
    has_long_numbers=True,
)


@contextmanager
def serving(command=None, models=HERE / "models", written=(), flags=(), env=None):
    """A ready server, on a copy of the folder `models` and on the harness's models `written`."""
    with tempfile.TemporaryDirectory() as home:
        if models is not None:
            shutil.copytree(models, Path(home, "repository"))
        flags = ["--exit-timeout-secs", "2", *flags]
        with Server(home, written, flags, command=server_command(command), env=env) as server:
            yield server


def only_model(name):
    """The flags with which a server loads this model and no other."""
    return ["--model-control-mode=explicit", f"--load-model={name}"]


def require_minilm():
    if not MINILM_WEIGHTS.exists():
        sys.exit("run examples/embeddings/download.py first")


def processes(server):
    root = psutil.Process(server.process.pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds(server):
    total = 0
    for process in processes(server):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def process_seconds(pid):
    """The CPU time of all of a process's threads, to the nanosecond. psutil rounds to 10 ms."""
    return time.clock_gettime(~pid << CPUCLOCK_FLAG_BITS | CPUCLOCK_SCHED)


def run(*command):
    if not shutil.which(command[0]):
        sys.exit("the load generators are missing: apt-get install wrk nghttp2-client")
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _load_http(work, server, seconds):
    body, headers = work.http_request()
    file, script = server.directory / "body", server.directory / "post.lua"
    file.write_bytes(body)
    lines = ['wrk.method = "POST"', f'wrk.body = io.open("{file}", "rb"):read("*a")']
    lines += [f'wrk.headers["{name}"] = "{value}"' for name, value in headers.items()]
    if work.counts_in:
        lines += ["local count = 0", "function request()", "count = count + 1"]
        lines += [
            f'wrk.headers["{work.counts_in}"] = tostring(count)',
            "return wrk.format()",
            "end",
        ]
    script.write_text("\n".join(lines))
    url = f"http://{server.address['http']}{work.path()}"
    report = run("wrk", "-t1", f"-c{work.clients}", f"-d{seconds}", "-s", str(script), url)
    # wrk's timeouts are left out, because it counts a request that was slow but answered as one.
    if re.search(r"Non-2xx|Socket errors:.*(connect|read|write) [1-9]", report):
        sys.exit(f"{work.name}: requests failed under load")
    return int(re.findall(r"(\d+) requests in", report)[0])


def _load_slowly(work, server, seconds):
    """Send one request at a time, and return how many were answered and the seconds they took.

    wrk abandons its last request, whose CPU would distort a round that has only a dozen.
    """
    body, headers = work.http_request()
    count, start = 0, time.monotonic()
    while time.monotonic() - start < seconds:
        server.http.post(work.path(), content=body, headers=headers).raise_for_status()
        count += 1
    return count, time.monotonic() - start


def _load_grpc(work, server, seconds):
    def successes():
        return server.statistics(work.model)["inference_stats"]["success"]["count"]

    message = grpc_request(work.model, {"X": work.sample()}).SerializeToString()
    file = server.directory / "body"
    file.write_bytes(struct.pack(">BI", 0, len(message)) + message)
    method = "ModelInfer" if work.protocol == "grpc" else "ModelStreamInfer"
    path = f"/inference.GRPCInferenceService/{method}"
    options = ["-c4", f"-m{work.clients // 4}", f"-D{seconds}", "-d", str(file)]
    options += ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    before = successes()
    if work.is_traced:
        done = call_for(seconds, server.ports["grpc"], path, file.read_bytes(), work.clients)
    else:
        report = run("h2load", *options, f"http://{server.address['grpc']}{path}")
        done = int(re.findall(r"(\d+) done", report)[0])
    # Neither generator reads grpc-status, so the server's own count must bear it out.
    if successes() - before < done - work.clients:
        sys.exit(f"{work.name}: requests failed under load")
    return done * work.responses


def measure(work, server, seconds):
    """Responses per second, and the server's CPU microseconds for each."""
    work.check(server)
    load = _load_http if work.protocol in ("json", "binary") else _load_grpc
    cpu = cpu_seconds(server)
    if work is HTTP_LARGE_JSON:
        count, seconds = _load_slowly(work, server, seconds)
    else:
        count = max(load(work, server, seconds), 1)
    time.sleep(0.3)  # deferred work, such as writing traces, is part of the cost
    return count / seconds, (cpu_seconds(server) - cpu) / count * 1e6


def measure_interleaved(work, servers, seconds):
    """Run `measure` on two HTTP servers, whose load generators take short turns.

    The machine's speed drifts from second to second, and short turns expose both servers to the
    same drift. Each server is under load for half the time, so its periodic work counts double.
    """
    with ThreadPoolExecutor(len(servers)) as pool:
        results = [pool.submit(measure, work, server, seconds) for server in servers]
        generators = []
        while len(generators) < len(servers) and not any(each.done() for each in results):
            time.sleep(0.005)
            generators = [each for each in psutil.Process().children() if each.name() == "wrk"]
        with suppress(psutil.NoSuchProcess):  # The turns end when the first wrk does.
            for paused in itertools.cycle(generators):
                paused.suspend()
                try:
                    time.sleep(TURN_SECS)
                finally:
                    paused.resume()
        return [each.result() for each in results]


@dataclass(frozen=True)
class Result:
    """Medians over the rounds. The ratios are to the last contender, within each round."""

    rate: float
    micros: float
    rate_ratio: float
    cpu_ratio: float


def in_turns(contenders, arguments):
    """Measure each pair of a workload and a server in turn, so that all see the same noise."""
    rounds = [
        [measure(work, server, arguments.seconds) for work, server in contenders]
        for _ in range(arguments.rounds)
    ]
    return [
        Result(
            *(statistics.median(row[index][part] for row in rounds) for part in (0, 1)),
            *(statistics.median(row[index][p] / row[-1][p] for row in rounds) for p in (0, 1)),
        )
        for index in range(len(contenders))
    ]


def timing_options(parser, rounds=3, seconds=3):
    parser.add_argument("--seconds", type=int, default=seconds)
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser.parse_args()

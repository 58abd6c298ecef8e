"""Time and memory below each limit, at a usual size and at ten times that.

`python benchmarks/limits.py [WORD]`. Each figure comes from a fresh server. Time is the CPU time
of the gateway and its workers, and memory is the growth of their peak RSS. Both are linear if the
ratio is about 10 or less.
"""

import gzip
import json
import resource
import socket
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
from loads import process_seconds

from harness import TIMEOUT, Client, Server, Stream, ensemble, inp, ints, out, python_model, step

MIB = 1 << 20
SOURCE = """
import asyncio

def number(request):
    return int(request.inputs()[0].as_numpy().flat[0])

def tensor(name, value):
    return pb_utils.Tensor(name, np.array([value], np.int32))

def call(model, value):
    inputs = [tensor("IN", value)]
    request = pb_utils.InferenceRequest(model_name=model, inputs=inputs, requested_output_names=[])
    return request.async_exec()

def reply():
    return pb_utils.InferenceResponse([tensor("OUT", 0)])

class TritonPythonModel:
    async def execute(self, requests):
        (request,) = requests
"""
FINISH = "request.get_response_sender().send({}, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)"
OUT = out("OUT", "INT32", [1])
NUMBER = inp("IN", "INT32", [1]) + OUT
DECOUPLED = NUMBER + "model_transaction_policy { decoupled: true }"


def model(name, config, *lines):
    return python_model(name, config, SOURCE + "".join(f"        {line}\n" for line in lines))


def sink(inputs):
    return [model("m", inputs + OUT, "return [reply()]")]


FLOATS = sink(inp("IN", "FP32", [-1]))
LEAF = model("leaf", NUMBER, "return [reply()]")


def post(server, body, headers=None, times=1):
    for _ in range(times):
        server.http.post("/v2/models/m/infer", content=body, headers=headers).raise_for_status()


def json_body(data, count):
    entry = {"name": "IN", "datatype": "FP32", "shape": [count], "data": data}
    return json.dumps({"inputs": [entry]}).encode()


def infer(protocol, make, times=1):
    def send(server, size):
        with Client(server, protocol) as client:
            for _ in range(times):
                client.infer("m", make(size))

    return send


def floats(size):
    return {"IN": np.ones(size * MIB // 4, np.float32)}


def nested(server, depth):
    data = [0.5] * 10
    for _ in range(depth):
        data = [data]
    post(server, json_body([data] * 5000, 50_000))


def compressed(server, size):
    noise = np.random.default_rng(0).integers(0, 9, size * MIB // 4).astype(np.float32)
    headers = {"content-encoding": "gzip", "inference-header-content-length": "0"}
    post(server, gzip.compress(noise.tobytes(), 1), headers)


def connections(opening):
    def hold(server, count):
        with ExitStack() as stack:
            for _ in range(count):
                address = ("127.0.0.1", server.ports["http"])
                stack.enter_context(socket.create_connection(address, TIMEOUT)).sendall(opening)
            with Client(server, "http") as client:
                client.infer("m", {"IN": np.ones(1, np.float32)})

    return hold


def stream(server, count):
    with Stream(server) as responses:
        responses.send("m", {"IN": ints([count])})
        assert sum(bool(message.outputs) for message in responses.finish()) == count


def number(size):
    return {"IN": ints([size])}


# The usual size, the models, and what sends a request of a size.
CASES = {
    "HTTP body, MiB": (10, FLOATS, infer("http", floats)),
    "gRPC message, MiB": (10, FLOATS, infer("grpc", floats)),
    "decompressed body, MiB": (10, FLOATS, compressed),
    "JSON elements": (300_000, FLOATS, lambda server, n: post(server, json_body([0.25] * n, n))),
    "BYTES elements": (
        100_000,
        sink(inp("IN", "STRING", [-1])),
        infer("grpc", lambda size: {"IN": np.full(size, b"word", object)}),
    ),
    "JSON depth": (5, FLOATS, nested),
    "tensors": (
        400,
        sink("".join(inp(f"T{n}", "INT32", [1], "optional: true") for n in range(4000))),
        infer("grpc", lambda size: {f"T{n}": ints([n]) for n in range(size)}, times=5),
    ),
    "headers": (
        100,
        FLOATS,
        lambda server, n: post(server, json_body([1], 1), [("padding", "x" * 20)] * n, times=50),
    ),
    "connections": (800, FLOATS, connections(b"")),
    "half-sent requests": (
        800,
        FLOATS,
        connections(
            b"POST /v2/models/m/infer HTTP/1.1\r\nHost: h\r\ncontent-length: 9999\r\n\r\n{"
        ),
    ),
    "ensemble fan-out": (
        1000,
        [
            LEAF,
            model(
                "source",
                DECOUPLED,
                "for _ in range(number(request)):",
                "    request.get_response_sender().send(reply())",
                FINISH.format(None),
            ),
            ensemble(
                "m",
                NUMBER,
                step("source", {"IN": "IN"}, {"OUT": "each"}),
                step("leaf", {"IN": "each"}, {"OUT": "OUT"}),
            ),
        ],
        stream,
    ),
    "BLS fan-out": (
        900,
        [
            LEAF,
            model(
                "m",
                NUMBER,
                "calls = [call('leaf', 0) for _ in range(number(request))]",
                "answers = await asyncio.gather(*calls)",
                "assert not any(answer.has_error() for answer in answers)",
                "return [reply()]",
            ),
        ],
        infer("http", number),
    ),
    "BLS depth": (
        3,
        [
            model(
                "m",
                DECOUPLED,
                "if number(request) > 1:",
                "    assert not (await call('m', number(request) - 1)).has_error()",
                FINISH.format("reply()"),
            )
        ],
        infer("http", number, times=30),
    ),
}


def peak_mib(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure(models, send, size):
    with tempfile.TemporaryDirectory() as folder, Server(folder, models) as server:
        send(server, 1)
        gateway = psutil.Process(server.process.pid)
        pids = [process.pid for process in (gateway, *gateway.children())]
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        before = sum(map(process_seconds, pids)), sum(map(peak_mib, pids))
        send(server, size)
        server.debug("traces", limit=1)  # which waits for the traces to be stored
        # A helper process that the request has started counts whole, with its own start-up.
        pids = [process.pid for process in (gateway, *gateway.children())]
        return sum(map(process_seconds, pids)) - before[0], sum(map(peak_mib, pids)) - before[1]


def main():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))
    print("| What grows | Sizes | CPU ms | Ratio | Peak MiB |\n|---|---|---|---|---|")
    for name, (usual, models, send) in CASES.items():
        if all(word in name for word in sys.argv[1:]):
            (secs, mib), (secs10, mib10) = (measure(models, send, n) for n in (usual, 10 * usual))
            print(
                f"| {name} | {usual:,} and {10 * usual:,} | {1000 * secs:.0f} and "
                f"{1000 * secs10:.0f} | {secs10 / secs:.1f} | {mib:.0f} and {mib10:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

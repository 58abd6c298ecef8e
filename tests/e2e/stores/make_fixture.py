"""Makes the stored sample of the current format, which later releases must still read.

    .venv/bin/python tests/stores/make_fixture.py

Run it once for each new format version. A sample of a released format is never made again.
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import msgspec

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from clearspan.analysis.documents import trace_document
from clearspan.storage.blocks import FORMAT_VERSION, BlockFilter
from clearspan.storage.packing import make_blocks
from clearspan.storage.queries import TraceFilter, find, search
from clearspan.storage.sqlite_store import FILE_NAME, SqliteStore
from clearspan.tracing.records import Record
from e2e.stores.samples import PICKY, ask
from harness import (
    LENIENT,
    Client,
    Server,
    Stream,
    ensemble,
    ints,
    json_tensor,
    python_model,
    scale,
    step,
)
from harness.needs import ROOT
from harness.remotes import NUMBERS, remote

TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
COUNTER = python_model(
    "counter",
    NUMBERS + "model_transaction_policy { decoupled: true }",
    """
    import asyncio
    from opentelemetry import trace

    class TritonPythonModel:
        async def execute(self, requests):
            sender, (count,) = requests[0].get_response_sender(), requests[0].inputs()[0].as_numpy()
            with trace.get_tracer("counter").start_as_current_span("count", attributes={"n": 1}):
                print("counting to", count)
                await asyncio.create_task(asyncio.sleep(0.001 if count else 1))
            for index in range(count):
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.int32([index]))]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """,
)
CALLER = python_model(
    "caller",
    NUMBERS,
    """
    def call(values):
        inputs = [pb_utils.Tensor("IN", np.int32(values))]
        return pb_utils.InferenceRequest(model_name="picky", inputs=inputs).exec()

    class TritonPythonModel:
        def initialize(self, args):
            call([1])  # from outside any request

        def execute(self, requests):
            values = requests[0].inputs()[0].as_numpy()
            call(values)  # if it fails, that is ignored
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", values / 2)])]
    """,
)
BATCHING = """max_batch_size: 2
dynamic_batching { preferred_batch_size: 2 max_queue_delay_microseconds: 9000000 }"""
WARMUP = """response_cache { enable: true }
model_warmup {
  name: "zeros" batch_size: 1
  inputs { key: "IN" value { data_type: TYPE_INT32 dims: 1 zero_data: true } }
}"""


def send_traffic(server):
    one = {"IN": ints([1])}
    for value in (1, 2, -1):
        ask(server, value, id=f"order-{value}", traceparent=TRACEPARENT)
    server.http.post("/v2/models/picky/infer", json={"inputs": []})
    with Client(server, "grpc") as client:
        for model in ("cached", "cached", "caller", "far"):
            client.infer(model, one)
        client.infer("caller", {"IN": ints([-1])})
        for reply in [client.submit("batched", {"IN": ints([[1]])}) for _ in range(2)]:
            reply.result()
    with suppress(httpx.TimeoutException):  # which cancels it
        body = {"inputs": [json_tensor("IN", ints([0]))]}
        server.http.post("/v2/models/counter/infer", json=body, timeout=0.3)
    with Stream(server, [("traceparent", TRACEPARENT)]) as stream:
        stream.send("chain", {"IN": ints([100])})
        stream.finish()


def record_traffic(folder):
    """A gateway and the node behind it share one store."""
    flags = ["--state-dir", str(folder / "state")]
    with Server(folder / "node", [scale("far", 3)], flags) as node:
        models = [
            *(PICKY, COUNTER, CALLER, remote("far", [node])),
            scale("batched", 2, BATCHING),
            scale("cached", 2, WARMUP),
            python_model("broken", NUMBERS, "import absent"),
            ensemble(
                "chain",
                NUMBERS,
                step("counter", {"IN": "IN"}, {"OUT": "index"}),
                step("picky", {"IN": "index"}, {"OUT": "OUT"}),
            ),
        ]
        flags += [*LENIENT, "--capture=failures"]
        flags += ["--cache-config=local,size=65536", "--pinned-memory-pool-byte-size=1"]
        with Server(folder / "gateway", models, flags) as server:
            send_traffic(server)
    return SqliteStore.open_to_read(folder / "state")


def without_paths(records, folder):
    text = msgspec.json.encode(records).decode()
    for path in (folder, sys.prefix, sys.base_prefix, ROOT):
        text = text.replace(str(path), "/srv")
    return msgspec.json.decode(text, type=list[Record])


def main():
    target = Path(__file__).with_name(f"format-{FORMAT_VERSION}")
    (target / FILE_NAME).unlink(missing_ok=True)
    store = SqliteStore(target, 64 << 20)
    with tempfile.TemporaryDirectory() as folder:
        for hit in reversed(list(record_traffic(Path(folder)).scan(BlockFilter()))):
            for record in without_paths(hit.read(), folder):
                store.append(list(make_blocks(hit.tier, [record])))
    ids = [record.span_id for record in search(store, TraceFilter(limit=1000))]
    documents = [trace_document(find(store, id), private=True) for id in ids]
    lines = [json.dumps(document, separators=(",", ":")) for document in documents]
    (target / "traces.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()

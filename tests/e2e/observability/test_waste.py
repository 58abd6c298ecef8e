"""Standing waste on a real server. Each fault has a healthy twin, which must stay quiet."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest

from harness import NUMBERS, Client, inp, ints, out, python_model, wait_until
from harness.clients import json_tensor

# The last test needs most of one core for its workers.
pytestmark = pytest.mark.serial

ECHO = """
import support

class TritonPythonModel:
    def execute(self, requests):
        if gate := support.parameters(requests[0]).get("gate"):
            support.wait_at(gate)
        tensors = [pb_utils.get_input_tensor_by_name(r, "IN").as_numpy() for r in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", x)]) for x in tensors]
"""
# The workers bind themselves to one CPU, so that the machine's number of cores does not matter.
# There are six, so that together they get most of that CPU even if other programs want it.
THREADS = """
import contextlib, hashlib, os
from concurrent.futures import ThreadPoolExecutor

class TritonPythonModel:
    def initialize(self, args):
        self.cpu = max(os.sched_getaffinity(0))

    def execute(self, requests):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), {self.cpu})
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: hashlib.pbkdf2_hmac("sha256", b"", b"", 100_000), range(8)))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.int32([1]))])]
"""
BATCHING = "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 200000 }"
RAGGED = inp("IN", "INT32", [-1], "allow_ragged_batch: true") + out("OUT", "INT32", [-1])
SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 600000000 }"
MODELS = [
    python_model("uneven", NUMBERS + BATCHING, ECHO),
    python_model("ragged", RAGGED + BATCHING, ECHO),
    python_model("one_slot", NUMBERS + SEQUENCES, ECHO),
    python_model("echo", NUMBERS, ECHO),
    python_model("threads", NUMBERS + "instance_group { count: 6 }", THREADS),
    python_model("http_gated", NUMBERS, ECHO),
    python_model("grpc_gated", NUMBERS, ECHO),
]


def reported(server, code, model):
    (finding,) = wait_until(lambda: server.findings(code, model), f"{code} is reported")
    return finding


def test_uneven_lengths_are_reported_and_the_setting_in_the_hint_ends_that(server, stream):
    for model in ("ragged", "uneven"):
        for length in range(1, 65):
            stream.send(model, {"IN": ints([[1] * length])})
        assert not any(stream.read().error for _ in range(64))

    assert "allow_ragged_batch" in reported(server, "batches_split_by_shape", "uneven")["hint"]
    assert server.findings(model="ragged") == []
    assert server.statistics("ragged")["execution_count"] < 32


def test_a_sequence_is_reported_while_it_waits_for_a_slot(server, grpc_client):
    inputs = {"IN": ints([1])}
    grpc_client.infer("one_slot", inputs, sequence_id=7101, sequence_start=True)
    waiting = grpc_client.submit("one_slot", inputs, sequence_id=7102, sequence_start=True)

    assert "7101" in reported(server, "sequence_slots_full", "one_slot")["message"]
    assert not waiting.done()
    grpc_client.infer("one_slot", inputs, sequence_id=7101, sequence_end=True)
    assert waiting.result().lists() == {"OUT": [1]}


def test_a_large_tensor_is_reported_as_json_but_not_in_binary(server, http_client):
    array = np.arange(1_000_000, dtype=np.int32) % 100
    small = {"inputs": [json_tensor("IN", array[:30_000])]}
    for _ in range(4):
        http_client.infer("echo", {"IN": np.tile(array, 2)})
        assert server.http.post("/v2/models/echo/infer", json=small).is_success
    assert server.findings(model="echo") == []

    large = {"inputs": [json_tensor("IN", array)]}
    replies = []

    def is_reported():
        replies.extend(server.http.post("/v2/models/echo/infer", json=large) for _ in range(4))
        return server.findings("large_json_tensor", "echo")

    (finding,) = wait_until(is_reported, "the JSON is reported")
    assert "input `IN` and output `OUT`" in finding["message"]
    assert sum(bool(server.trace(r.headers["x-span-id"])["findings"]) for r in replies) == 1


@pytest.fixture
def regions(client):
    """Register `whole`, and `upper` as the second half of the same 32 bytes."""
    memory = SharedMemory(create=True, size=32)
    client.raw.register_system_shared_memory("whole", f"/{memory.name}", 32)
    client.raw.register_system_shared_memory("upper", f"/{memory.name}", 16, offset=16)
    yield
    client.raw.unregister_system_shared_memory()
    memory.close()
    memory.unlink()


def infer_in_memory(client, source, target, **options):
    """Call the protocol's own model. `source` and `target` are a region and an offset."""
    tensor, output = (
        client.api.InferInput("IN", [1], "INT32"),
        client.api.InferRequestedOutput("OUT"),
    )
    tensor.set_shared_memory(source[0], 4, source[1])
    output.set_shared_memory(target[0], 4, target[1])
    with Client(client.server, client.protocol) as own:
        own.raw.infer(f"{client.protocol}_gated", [tensor], outputs=[output], **options)


@pytest.mark.usefixtures("regions")
def test_an_output_over_an_open_requests_input_is_reported_but_served(server, client, gate):
    model = f"{client.protocol}_gated"
    for _ in range(3):
        infer_in_memory(client, ("whole", 16), ("whole", 16))
    with ThreadPoolExecutor() as pool, ExitStack() as cleanup:
        cleanup.callback(gate.open)
        send = partial(pool.submit, infer_in_memory, client)
        sent = [send(("whole", 16), ("whole", 0), parameters=gate.parameters)]
        gate.wait_for("entered")
        sent.append(send(("whole", 16), ("whole", 4)))
        server.wait_queued(model, 1)
        assert server.findings(model=model) == []

        sent.append(send(("whole", 8), ("upper", 0)))
        finding = reported(server, "shared_memory_overlap", model)

    assert "overlaps input `IN`" in finding["message"]
    assert "`upper` and `whole`" in finding["message"]
    assert [future.exception() for future in sent] == [None] * 3


def test_more_busy_threads_than_cores_are_reported(server, grpc_client):
    def is_reported():
        for future in [grpc_client.submit("threads", {"IN": ints([1])}) for _ in range(6)]:
            future.result()
        return server.findings("cpu_oversubscribed")

    (finding,) = wait_until(is_reported, "the threads are reported")

    assert (finding["context"]["model"], finding["context"]["cores"]) == ("threads", 1)

"""What a server keeps under `--capture SHARE`, as `verify` and `tune` then fetch it."""

import numpy as np
import pytest

from clearspan.readers.server import ServerReader
from clearspan.replay.traffic import fetch_traffic
from clearspan_engines.protocol.tensors import to_array
from harness import Client, inp, ints, out, python_model, scale

FLAGS = ["--capture=25%", "--capture-calls=2", "--max-capture-output-bytes=1KiB"]
FAILS_ON_ZERO = """
    class TritonPythonModel:
        def execute(self, requests):
            given = requests[0].inputs()[0].as_numpy()
            60 // int(given[0])
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", given)])]
"""
CALLS_THRICE = """
    class TritonPythonModel:
        def execute(self, requests):
            for _ in range(3):
                given = pb_utils.Tensor("IN", np.array([len(requests)], "i4"))
                pb_utils.InferenceRequest(
                    model_name="double", requested_output_names=["OUT"], inputs=[given]
                ).exec()
            return [pb_utils.InferenceResponse(error=pb_utils.TritonError("no")) for _ in requests]
"""
IO = inp("IN", "INT32", [-1]) + out("OUT", "INT32", [-1])
PAIRS = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 20000000 }"
MODELS = [
    scale("double", 2),
    python_model("plain", IO, FAILS_ON_ZERO),
    python_model("session", IO + "sequence_batching {}", FAILS_ON_ZERO),
    python_model("batch_calls", IO + PAIRS, CALLS_THRICE),
]


@pytest.fixture
def client(server):
    with Client(server, "http") as client:
        yield client


def cases(server, model):
    source = ServerReader(server.address["http"], server.token)
    return fetch_traffic(source, model, 1000).cases


def first_values(case):
    return [int(to_array(request.call.inputs[0]).flat[0]) for request in case]


def send_sequence(client, values):
    for n, value in enumerate(values):
        flags = {"sequence_start": n == 0, "sequence_end": n == len(values) - 1}
        client.infer("session", {"IN": ints([value])}, sequence_id=5, **flags)


def test_a_share_of_healthy_requests_is_kept_with_small_outputs_and_every_failure(server, client):
    for n in range(1, 201):
        client.infer("plain", {"IN": np.full(1 if n % 2 else 1000, n, np.int32)})
    for _ in range(5):
        with pytest.raises(Exception, match="ZeroDivisionError"):
            client.infer("plain", {"IN": ints([0])})

    calls = [request.call for (request,) in cases(server, "plain")]

    healthy = [call for call in calls if not call.error]
    # By chance alone, the count is outside these bounds once in a hundred million runs.
    assert len(calls) - len(healthy) == 5 and 15 < len(healthy) < 90
    for call in healthy:
        if call.inputs[0].shape == (1,):
            assert call.responses[0][0].data == call.inputs[0].data
        else:
            assert "--max-capture-output-bytes" in call.why_no_outputs()


def test_sequences_are_sampled_whole_and_a_failure_brings_its_start(server, client):
    for n in range(1, 81):
        send_sequence(client, [n, n, n])
    for n in range(100, 110):
        with pytest.raises(Exception, match="ZeroDivisionError"):
            send_sequence(client, [n, n, 0])

    kept = list(map(first_values, cases(server, "session")))

    healthy = [values for values in kept if values[0] < 100]
    assert 0 < len(healthy) < 60 and all(values == values[:1] * 3 for values in healthy)
    assert sorted(kept)[len(healthy) :] == [[n, n, 0] for n in range(100, 110)]


def test_a_call_that_a_batch_made_is_kept_once_and_known_to_each_member(server, client):
    for future in [client.submit("batch_calls", {"IN": ints([[n]])}) for n in (1, 2)]:
        assert future.exception()

    captures = [request.capture for (request,) in cases(server, "batch_calls")]

    owner, mate = sorted(captures, key=lambda capture: len(capture.shared))
    assert (len(owner.calls()), owner.omitted) == (3, {"double": 1})
    assert [(call.model, call.kept_in) for call in mate.shared] == [("double", owner.span_id)]

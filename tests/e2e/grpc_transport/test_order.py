"""On a stream, models that are not decoupled answer in the order of the requests."""

import grpc
import pytest

from harness import Stream, inp, ints, out, probe, python_model, wait_until

ZEROS = """
import support

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        if gate := support.parameters(request).get("gate"):
            support.wait_at(gate, request.is_cancelled)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.zeros(4 << 20, np.uint8))])]
"""
TWO_INSTANCES = "instance_group { count: 2 kind: KIND_CPU }"
MODELS = [
    probe("probe"),
    python_model(
        "zeros", inp("IN", "INT32", [1]) + out("OUT", "UINT8", [-1]) + TWO_INSTANCES, ZEROS
    ),
]
FLAGS = ["--max-stream-buffer-bytes=1MiB"]
ONE = {"IN": ints([1])}
REFUSED = {
    "no such model": {"model": "absent"},
    "no such version": {"model": "probe", "model_version": "7"},
    "bad parameter": {"model": "probe", "parameters": {"priority": "high"}},
}


def wait_for_end(server, id):
    def has_ended():
        traces = server.debug("traces")["traces"]
        return any(t["request_id"] == id and t["status"] != "running" for t in traces)

    wait_until(has_ended, f"request {id} has ended")


@pytest.mark.parametrize("fault", REFUSED)
def test_a_refusal_waits_its_turn(server, gate, fault):
    with Stream(server) as stream:
        stream.send("probe", ONE, gate.parameters, id="before")
        stream.send(inputs=ONE, id=fault, **REFUSED[fault])
        stream.send("probe", ONE, id="after")
        wait_for_end(server, fault)
        gate.open()

        answers = [(message.id, bool(message.error)) for message in stream.finish()]

    assert answers == [("before", False), (fault, True), ("after", False)]


def test_a_refusal_that_ends_the_stream_loses_no_earlier_answer(server, gate):
    with Stream(server, [("triton_grpc_error", "true")]) as stream:
        stream.send("probe", ONE, gate.parameters, id="before")
        stream.send("absent", ONE, id="fatal")
        wait_for_end(server, "fatal")
        gate.open()

        assert stream.read().id == "before"
        with pytest.raises(grpc.RpcError, match="absent"):
            stream.read()


def test_the_answers_behind_a_slow_request_do_not_cost_it_its_own(server, gate):
    with Stream(server) as stream:
        stream.send("zeros", ONE, gate.parameters)
        gate.wait_for("entered")
        for _ in range(12):
            stream.send("zeros", ONE)
        wait_until(lambda: server.findings("reader_too_slow"), "the backlog is refused")
        gate.open()

        errors = [next(stream.call).error_message for _ in range(13)]

    assert errors[0] == ""
    assert any("wait for an earlier request" in error for error in errors)

"""Sequences on real workers, where they meet ordering, cancellation and lost instances."""

from harness import (
    NUMBERS,
    Stream,
    ensemble,
    ints,
    python_model,
    rejected,
    step,
    wait_until,
)
from harness.remotes import EACH

# It counts its sequence's requests. At 13 it dies, and from then on cannot be loaded.
COUNTER = """
import os, support

class TritonPythonModel:
    def initialize(self, args):
        self.mark = args["model_repository"] + "/broken"
        assert not os.path.exists(self.mark)

    def execute(self, requests):
        (request,) = requests
        if request.inputs()[0].as_numpy()[0] == 13:
            open(self.mark, "w").close()
            os._exit(1)
        if gate := support.parameters(request).get("gate"):
            support.wait_at(gate)
        count = pb_utils.get_input_tensor_by_name(request, "SEEN").as_numpy() + 1
        return [pb_utils.InferenceResponse([pb_utils.Tensor(n, count) for n in ("OUT", "NEXT")])]
"""
IN_ORDER = "oldest { max_candidate_sequences: 1 preserve_ordering: true }"
ONE = {"IN": ints([1])}


def counter(name, strategy="", instances=1):
    config = f"""
    instance_group {{ count: {instances} kind: KIND_CPU }}
    sequence_batching {{
      max_sequence_idle_microseconds: 600000000 {strategy}
      state {{
        input_name: "SEEN" output_name: "NEXT" data_type: TYPE_INT32 dims: 1
        initial_state {{ name: "zero" data_type: TYPE_INT32 dims: 1 zero_data: true }}
      }}
    }}"""
    return python_model(name, NUMBERS + config, COUNTER)


MODELS = [
    counter("one_slot", IN_ORDER),
    counter("two_in_order", IN_ORDER, instances=2),
    counter("cancelled"),
    counter("fragile", instances=2),
    counter("after_stream"),
    EACH,
    ensemble(
        "streamed",
        NUMBERS,
        step("each", {"IN": "IN"}, {"OUT": "one"}),
        step("after_stream", {"IN": "one"}, {"OUT": "OUT"}),
    ),
]


def count(client, model, id, inputs=ONE, **options):
    return client.infer(model, inputs, sequence_id=id, **options)["OUT"].item()


def test_one_that_waits_for_a_slot_does_not_hold_up_the_one_in_it(server, grpc_client):
    count(grpc_client, "one_slot", 1, sequence_start=True)
    waiting = grpc_client.submit(
        "one_slot", ONE, sequence_id=2, sequence_start=True, request_id="waits"
    )
    server.wait_queued("one_slot", 1)

    assert count(grpc_client, "one_slot", 1, sequence_end=True) == 2
    assert waiting.result().lists() == {"OUT": [1]}
    (queue,) = [span for span in server.trace("waits")["spans"] if span["name"] == "queue"]
    assert queue["attributes"]["clearspan.queue.batching_ns"] == 0, "it has no queue delay"


def test_a_sequence_goes_on_after_its_answer_was_held_for_order(server, grpc_client, gate):
    model, start = "two_in_order", {"sequence_start": True}
    slow = grpc_client.submit(model, ONE, sequence_id=1, parameters=gate.parameters, **start)
    gate.wait_for("entered")
    held = grpc_client.submit(model, ONE, sequence_id=2, **start)
    wait_until(lambda: server.statistics(model)["execution_count"], "the second has run")
    gate.open()

    assert [answer.result()["OUT"].item() for answer in (slow, held)] == [1, 1]
    assert count(grpc_client, model, 2) == 2


def test_cancelling_a_running_request_ends_a_sequence_that_has_state(server, grpc_client, gate):
    count(grpc_client, "cancelled", 1, sequence_start=True)
    with Stream(server) as stream:
        stream.send("cancelled", ONE, {"sequence_id": 1} | gate.parameters)
        gate.wait_for("entered")
    wait_until(lambda: not server.metric("clearspan_open_calls", model="cancelled"), "it has ended")
    gate.open()

    with rejected(naming="one of its requests was cancelled"):
        count(grpc_client, "cancelled", 1)
    assert count(grpc_client, "cancelled", 1, sequence_start=True) == 1


def test_new_sequences_avoid_an_instance_that_cannot_be_restarted(grpc_client):
    with rejected(naming="exited"):
        count(grpc_client, "fragile", 1, {"IN": ints([13])}, sequence_start=True)

    for id in (2, 3):
        assert count(grpc_client, "fragile", id, sequence_start=True, sequence_end=True) == 1


def test_cancelling_an_ensemble_ends_all_the_calls_that_its_sequence_holds(server, gate):
    parameters = {"sequence_id": 1, "sequence_start": True} | gate.parameters
    with Stream(server) as stream:
        stream.send("streamed", {"IN": ints([1, 2, 3, 4])}, parameters)
        server.wait_queued("after_stream", 3)

    wait_until(lambda: not server.metric("clearspan_open_calls", model="streamed"), "it has ended")
    gate.open()
    assert server.metric("clearspan_open_calls", model="after_stream") == 0
    assert server.findings("internal_error") == []

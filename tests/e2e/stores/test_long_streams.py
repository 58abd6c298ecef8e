"""However long a stream runs, its trace stays small and keeps what matters."""

import pytest

from harness import (
    DECOUPLED,
    NUMBERS,
    TIMEOUT,
    ensemble,
    grpc_request,
    ints,
    python_model,
    scale,
    step,
    wait_until,
)

RESPONSES = 100_000

MODELS = [
    # Sends IN[0] responses, each holding the rest of IN. It is talkative, and one of them is off.
    python_model(
        "source",
        NUMBERS + DECOUPLED,
        """
        class TritonPythonModel:
            def execute(self, requests):
                count, *rest = pb_utils.get_input_tensor_by_name(requests[0], "IN").as_numpy()
                sender = requests[0].get_response_sender()
                for index in range(count):
                    if index % 100 == 0:
                        print("chunk", index, "." * 1000)
                    is_off = rest == [-1] and index == 54321
                    value = np.array(rest, np.int64 if is_off else np.int32)
                    sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("OUT", value)]))
                sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        """,
    ),
    scale("twice", 2),
    ensemble(
        "chain",
        NUMBERS,
        step("source", {"IN": "IN"}, {"OUT": "chunk"}),
        step("twice", {"IN": "chunk"}, {"OUT": "OUT"}),
    ),
    ensemble(
        "nested",
        NUMBERS,
        step("source", {"IN": "IN"}, {"OUT": "sentence"}),
        step("source", {"IN": "sentence"}, {"OUT": "OUT"}),
    ),
]


@pytest.mark.parametrize(
    ("model", "values"),
    [("source", [RESPONSES, -1]), ("chain", [RESPONSES, 1]), ("nested", [50, RESPONSES // 50, 1])],
)
def test_100_000_responses_leave_a_trace_under_400_kb(server, model, values):
    request = grpc_request(model, {"IN": ints(values)}, id=model)
    messages = server.stub.ModelStreamInfer(iter([request]), timeout=10 * TIMEOUT)
    assert sum(bool(message.infer_response.outputs) for message in messages) == RESPONSES
    wait_until(lambda: server.trace(model)["status"] != "running", "the request has ended")

    headers = {"Authorization": f"Bearer {server.token}"}
    reply = server.http.get(f"/debug/traces/{model}", headers=headers)

    assert len(reply.content) < 400_000
    span = reply.json()["spans"][1]
    kept = [event["attributes"]["index"] for event in span["events"] if event["name"] == "response"]
    assert span["attributes"]["clearspan.responses.count"] == RESPONSES
    assert {0, RESPONSES - 1} | ({54321} if model == "source" else set()) <= set(kept)

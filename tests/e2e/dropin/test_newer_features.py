"""What Triton documents today, and the conformance suite could not check against 2.51."""

import json

from harness import (
    DECOUPLED,
    NUMBERS,
    inp,
    ints,
    out,
    probe,
    python_model,
    rejected,
    strings,
    wait_until,
)

ROW = {"IN": ints([[1]])}
FLAGS = ["--model-control-mode", "explicit", "--load-model", "*"]
MODELS = [
    probe(
        "ordered",
        """max_batch_size: 1 instance_group { count: 2 }
        dynamic_batching { preserve_ordering: true }""",
    ),
    probe(
        "lenient",
        """max_batch_size: 1
        dynamic_batching {
          priority_levels: 2 default_priority_level: 2
          default_queue_policy { timeout_action: DELAY allow_timeout_override: true }
        }""",
    ),
    python_model(
        "countdown",
        NUMBERS + DECOUPLED + "max_batch_size: 4 sequence_batching { iterative_sequence: true }",
        """
        class TritonPythonModel:
            left = {}

            def execute(self, requests):
                for request in requests:
                    id = request.correlation_id()
                    if request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                        self.left[id] = request.inputs()[0].as_numpy()
                    left = self.left[id] = self.left[id] - 1
                    if left.any():
                        request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
                    request.get_response_sender().send(
                        pb_utils.InferenceResponse([pb_utils.Tensor("OUT", left)]),
                        0 if left.any() else pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL,
                    )
        """,
    ),
    python_model(
        "reschedules_wrongly",
        NUMBERS,
        """
        class TritonPythonModel:
            def execute(self, requests):
                requests[0].set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
                return [None]
        """,
    ),
    python_model(
        "moody",
        NUMBERS,
        """
        class TritonPythonModel:
            ready = True

            def is_ready(self):
                return self.ready

            def execute(self, requests):
                self.ready = bool(requests[0].inputs()[0].as_numpy()[0])
                outputs = [pb_utils.Tensor("OUT", np.zeros(1, np.int32))]
                parameters = {"ready": self.ready, "count": 3, "note": "é"}
                return [pb_utils.InferenceResponse(outputs, parameters=parameters)]
        """,
    ),
    python_model(
        "endless",
        NUMBERS + DECOUPLED,
        """
        import time

        class TritonPythonModel:
            def execute(self, requests):
                sender = requests[0].get_response_sender()
                while not sender.is_cancelled():
                    outputs = [pb_utils.Tensor("OUT", np.ones(1, np.int32))]
                    sender.send(pb_utils.InferenceResponse(outputs, parameters={"from": "endless"}))
                    time.sleep(0.01)
                sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        """,
    ),
    python_model(
        "has_enough",
        inp("IN", "INT32", [-1]) + out("REPORT", "STRING", [1]),
        """
        import support

        class TritonPythonModel:
            def execute(self, requests):
                call = pb_utils.InferenceRequest(
                    model_name="endless", inputs=requests[0].inputs(), requested_output_names=[]
                )
                responses = call.exec(decoupled=True)
                parameters = next(responses).parameters()
                responses.cancel()
                cancelled = list(responses)[-1].error().code() == pb_utils.TritonError.CANCELLED
                return [pb_utils.InferenceResponse([support.report([parameters, cancelled])])]
        """,
    ),
    python_model(
        "routes",
        inp("NAME", "STRING", [1]) + out("OUT", "INT32", [-1]),
        """
        class TritonPythonModel:
            def execute(self, requests):
                (name,) = requests[0].inputs()[0].as_numpy()
                assert pb_utils.is_model_ready(name)
                call = pb_utils.InferenceRequest(
                    model_name=name,
                    inputs=[pb_utils.Tensor(b"IN", np.ones(1, np.int32))],
                    requested_output_names=[b"OUT"],
                )
                values = call.exec().output_tensors()[0].as_numpy()
                return [pb_utils.InferenceResponse([pb_utils.Tensor(np.str_("OUT"), values)])]
        """,
    ),
    python_model(
        "elsewhere",
        NUMBERS + 'default_model_filename: "serve.py"',
        "raise SystemExit('model.py is not the model')",
        files={
            "1/maths/__init__.py": "from .tables import FACTOR",
            "1/maths/tables.py": "FACTOR = 3",
            "1/serve.py": """
import triton_python_backend_utils as pb_utils
from .maths import FACTOR

class TritonPythonModel:
    def execute(self, requests):
        values = requests[0].inputs()[0].as_numpy() * FACTOR
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", values)])]
""",
        },
    ),
]


def events(server, id, name):
    spans = server.trace(id)["spans"]
    return [e["attributes"] for span in spans for e in span["events"] if e["name"] == name]


def test_preserve_ordering_holds_a_later_answer_back(server, http_client, gate):
    first = http_client.submit("ordered", ROW, parameters=gate.parameters, request_id="first")
    gate.wait_for("entered")
    second = http_client.submit("ordered", ROW, request_id="second")
    wait_until(lambda: server.statistics("ordered")["execution_count"] == 1, "the second has run")

    assert server.trace("second")["status"] == "running"
    gate.open()
    assert [call.result().report["id"] for call in (first, second)] == ["first", "second"]


def test_the_delay_action_puts_a_late_request_behind_the_others(server, http_client, gate):
    held = http_client.submit("lenient", ROW, parameters=gate.parameters)
    gate.wait_for("entered")
    late = http_client.submit("lenient", ROW, timeout=1, request_id="late")
    server.wait_queued("lenient", 1)
    wait_until(lambda: events(server, "late", "delayed"), "its time-out has passed")
    punctual = http_client.submit("lenient", ROW)
    server.wait_queued("lenient", 2)
    gate.open()

    calls = [call.result().report["call"] for call in (held, punctual, late)]
    assert calls == sorted(calls)
    assert events(server, "late", "priority") == [{"level": 2}]


def test_an_iterative_sequence_is_rescheduled_until_it_is_done(server, stream):
    stream.send("countdown", {"IN": ints([[2]])}, id="two")
    stream.send("countdown", {"IN": ints([[4]])}, id="four")

    messages = stream.finish()

    for id, expected in (("four", [3, 2, 1, 0]), ("two", [1, 0])):
        assert [m.outputs["OUT"][0][0] for m in messages if m.id == id] == expected
        assert len(events(server, id, "rescheduled")) == len(expected) - 1
        assert [event["start"] for event in events(server, id, "sequence")] == [True]


def test_rescheduling_needs_an_iterative_sequence(client):
    with rejected(naming="not iterative"):
        client.infer("reschedules_wrongly", {"IN": ints([1])})


def test_is_ready_decides_the_models_readiness(client):
    for value in (0, 1):
        client.infer("moody", {"IN": ints([value])})

        assert client.raw.is_model_ready("moody") is bool(value)


def test_response_parameters_reach_the_client(http_client, grpc_client):
    over_http, over_grpc = (
        client.infer("moody", {"IN": ints([1])}).response["parameters"]
        for client in (http_client, grpc_client)
    )

    assert over_http == {"ready": True, "count": 3, "note": "é"}
    assert over_grpc == {
        "ready": {"bool_param": True},
        "count": {"int64_param": "3"},
        "note": {"string_param": "é"},
    }


def test_a_bls_iterator_has_parameters_and_can_be_cancelled(client):
    for _ in range(2):  # the second call shows that the callee was freed
        parameters, cancelled = client.infer("has_enough", {"IN": ints([1])}).report

        assert (json.loads(parameters), cancelled) == ({"from": "endless"}, True)


def test_names_may_be_bytes_as_they_come_out_of_a_tensor(client):
    assert client.infer("routes", {"NAME": strings([b"elsewhere"])}).lists() == {"OUT": [3]}


def test_default_model_filename_and_relative_imports(client):
    assert client.infer("elsewhere", {"IN": ints([2])}).lists() == {"OUT": [6]}

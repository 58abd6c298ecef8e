"""Items 19 to 30 of the conformance README, where Triton 2.51 is buggy or strict."""

import socket
import uuid
from pathlib import Path

import numpy as np
import pytest

from harness import (
    Server,
    ensemble,
    floats,
    inp,
    ints,
    json_tensor,
    out,
    probe,
    python_model,
    rejected,
    scale,
    step,
    wait_until,
)
from harness.remotes import EACH, NUMBERS

ONE = {"IN": ints([1])}
ROW = {"IN": ints([[1]])}
FLAGS = ["--cache-config", "local,size=1048576", "--http-header-forward-pattern", "^x-tenant$"]
MODELS = [
    probe("probe"),
    scale("double", 2),
    probe(
        "cached",
        "response_cache { enable: true }",
        inputs=inp("IN", "INT32", [-1, -1]),
    ),
    probe(
        "impatient",
        """max_batch_size: 1
        dynamic_batching { default_queue_policy { allow_timeout_override: true } }""",
    ),
    probe("batched", "max_batch_size: 4 dynamic_batching {}"),
    probe(
        "named_sequences",
        """max_batch_size: 2
        sequence_batching {
          oldest { max_candidate_sequences: 4 max_queue_delay_microseconds: 60000000 }
          control_input {
            name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING }
          }
        }""",
    ),
    ensemble(
        "wrapper",
        inp("IN", "INT32", [-1]) + out("REPORT", "STRING", [1]),
        step("probe", {"IN": "IN"}, {"REPORT": "REPORT"}),
    ),
    ensemble(
        "chain",
        inp("IN", "INT32", [-1]) + out("HALF", "INT32", [-1]) + out("WHOLE", "INT32", [-1]),
        step("double", {"IN": "IN"}, {"OUT": "HALF"}),
        step("double", {"IN": "HALF"}, {"OUT": "WHOLE"}),
    ),
    python_model(
        "half",
        inp("IN", "FP16", [-1]) + out("OUT", "FP16", [-1]) + out("TYPE", "INT32", [1]),
        """
        class TritonPythonModel:
            def execute(self, requests):
                (tensor,) = requests[0].inputs()
                outputs = [
                    pb_utils.Tensor.from_dlpack("OUT", tensor.as_numpy() / 2),
                    pb_utils.Tensor("TYPE", np.array([tensor.triton_dtype()], np.int32)),
                ]
                return [pb_utils.InferenceResponse(outputs)]
        """,
    ),
    EACH,
    python_model(
        "iterates",
        inp("IN", "INT32", [-1]) + out("SEEN", "STRING", [-1]),
        """
        class TritonPythonModel:
            def execute(self, requests):
                call = pb_utils.InferenceRequest(
                    model_name="each", inputs=requests[0].inputs(), requested_output_names=["OUT"]
                )
                seen = ["error" if r.has_error() else "value" for r in call.exec(decoupled=True)]
                tensor = pb_utils.Tensor("SEEN", np.array(seen, object))
                return [pb_utils.InferenceResponse([tensor])]
        """,
    ),
    python_model(
        "running_total",
        NUMBERS
        + """max_batch_size: 2
        sequence_batching { state {
          input_name: "BEFORE" output_name: "AFTER" data_type: TYPE_INT32 dims: [1]
          initial_state { data_type: TYPE_INT32 dims: [1] zero_data: true name: "zero" }
        } }""",
        """
        def respond(request):
            total = sum(tensor.as_numpy() for tensor in request.inputs())
            return pb_utils.InferenceResponse([pb_utils.Tensor(n, total) for n in ("OUT", "AFTER")])

        class TritonPythonModel:
            def execute(self, requests):
                return [respond(request) for request in requests]
        """,
    ),
]


def infer_json(server, model, inputs):
    tensors = [json_tensor(name, array) for name, array in inputs.items()]
    return server.http.post(f"/v2/models/{model}/infer", json={"inputs": tensors})


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "/v2/models/double/infer", '{"inputs": [', 400),
        (
            "POST",
            "/v2/models/double/infer",
            '{"inputs": [{"name": "IN", "datatype": "INT32", "shape": [3], "data": [1]}]}',
            400,
        ),
        ("POST", "/v2/models/absent/infer", '{"inputs": []}', 404),
        ("GET", "/v2/models/absent", None, 404),
        ("GET", "/v2/models/absent/ready", None, 404),
        ("GET", "/v2/models/absent/stats", None, 404),
        ("GET", "/v2/nowhere", None, 404),
    ],
)
def test_19_a_clients_mistake_is_a_4xx_in_json(server, method, path, body, status):
    response = server.http.request(method, path, content=body)

    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    assert response.json()["error"] and response.json()["hint"]


def test_19_loading_an_unknown_model_is_a_404(tmp_path):
    with Server(tmp_path, [], ["--model-control-mode", "explicit"]) as server:
        assert server.http.post("/v2/repository/models/absent/load").status_code == 404


def test_20_fp16_travels_as_json(server):
    response = infer_json(server, "half", {"IN": np.array([1, 0.5], np.float16)})

    assert response.json()["outputs"][0]["data"] == [0.5, 0.25]


def test_20_a_unary_call_takes_a_decoupled_models_one_response(client):
    assert client.infer("each", {"IN": ints([7])}).lists() == {"OUT": [7]}


def test_21_generate_gives_a_models_failure_its_own_status(server):
    failed = server.http.post("/v2/models/probe/generate", json={"IN": [1], "fail": "INTERNAL"})
    several = server.http.post("/v2/models/each/generate", json={"IN": [1, 2]})

    assert failed.status_code == 500
    assert (several.status_code, several.json()["code"]) == (400, "unary_call_to_stream")


def test_21_generate_forwards_headers(server):
    response = server.http.post(
        "/v2/models/probe/generate", json={"IN": [1]}, headers={"x-tenant": "blue"}
    )

    assert '"x-tenant": "blue"' in response.json()["REPORT"]


def test_22_a_request_can_set_a_timeout_where_there_is_no_default(client, gate):
    held = client.submit("impatient", ROW, parameters=gate.parameters)
    gate.wait_for("entered")

    with rejected(503, "UNAVAILABLE", naming="timeout"):
        client.infer("impatient", ROW, timeout=1000)
    gate.open()
    held.result()


def test_23_cancelling_an_ensemble_reaches_its_running_step(stream, gate):
    stream.send("wrapper", ONE, gate.parameters)
    gate.wait_for("entered")

    stream.call.cancel()

    assert gate.wait_for("cancelled")


def test_23_a_cancelled_request_never_runs(server, grpc_client, stream, gate):
    held = grpc_client.submit("batched", ROW, parameters=gate.parameters)
    gate.wait_for("entered")
    stream.send("batched", ROW, id="given up")
    server.wait_queued("batched", 1)

    stream.call.cancel()
    server.wait_queued("batched", 0)
    gate.open()
    call = held.result().report["call"]

    report = grpc_client.infer("batched", ROW, request_id="next").report
    assert (report["call"], report["batch"]) == (call + 1, ["next"])


@pytest.mark.parametrize(("output", "value"), [("HALF", 2), ("WHOLE", 4)])
def test_24_an_output_that_also_feeds_a_step_can_be_asked_for_or_not(client, output, value):
    assert client.infer("chain", ONE, [output]).lists() == {output: [value]}


def test_25_the_cache_tells_shapes_and_parameters_apart(http_client):
    def call_number(array, **parameters):
        return http_client.infer("cached", {"IN": array}, parameters=parameters).report["call"]

    wide = ints([[1, 2]])
    numbers = [call_number(wide), call_number(wide.T), call_number(wide, mood="calm")]

    assert len(set(numbers)) == 3
    assert call_number(wide) == numbers[0]


def test_25_an_error_is_not_cached(client):
    for _ in range(2):
        with rejected(naming="asked to fail"):
            client.infer("cached", ROW, parameters={"fail": "INTERNAL"})


def test_26_implicit_state_is_carried_for_a_python_model(client):
    def add(id, value, **flags):
        return client.infer("running_total", {"IN": ints([[value]])}, sequence_id=id, **flags)

    add(1, 5, sequence_start=True)
    add(2, 100, sequence_start=True)

    assert add(1, 6, sequence_end=True).lists() == {"OUT": [[11]]}
    assert add(2, 1, sequence_end=True).lists() == {"OUT": [[101]]}


def test_26_one_request_sequences_with_string_ids_share_a_batch(client):
    alone = {"sequence_start": True, "sequence_end": True}
    calls = [
        client.submit("named_sequences", ROW, sequence_id=id, request_id=id, **alone) for id in "ab"
    ]

    reports = [call.result().report for call in calls]
    assert [report["inputs"]["ID"] for report in reports] == [[["a"]], [["b"]]]
    assert sorted(reports[0]["batch"]) == ["a", "b"]


def test_27_an_error_after_the_first_response_reaches_a_bls_iterator(client):
    assert client.infer("iterates", {"IN": ints([1, -1])}).lists() == {"SEEN": [b"value", b"error"]}


def test_28_triton_dtype_and_from_dlpack_of_a_numpy_array_work(client):
    result = client.infer("half", {"IN": floats([3]).astype(np.float16)})

    assert result.lists() == {"OUT": [1.5], "TYPE": [10]}  # TYPE_FP16


def test_29_regions_of_one_key_are_read_at_their_offsets_and_free_at_once(client):
    file = Path("/dev/shm", f"clearspan-test-{uuid.uuid4().hex}")
    file.write_bytes(ints([1, 2, 3, 4]).tobytes())
    try:
        for name, offset in (("front", 0), ("back", 8)):
            client.raw.register_system_shared_memory(name, f"/{file.name}", 8, offset)
        for name, expected in (("front", [2, 4]), ("back", [6, 8])):
            tensor = client.api.InferInput("IN", [2], "INT32").set_shared_memory(name, 8)
            assert client.raw.infer("double", [tensor]).as_numpy("OUT").tolist() == expected
            client.raw.unregister_system_shared_memory(name)
    finally:
        file.unlink()


def test_30_the_empty_final_response_has_the_version(stream):
    stream.send("each", ONE, empty_final=True)

    last = stream.read_to_final()[-1]
    assert (last.outputs, last.response.model_version) == ({}, "1")


def test_30_an_unknown_trace_level_is_refused(server):
    response = server.http.post("/v2/trace/setting", json={"trace_level": ["TIMESTAMP"]})

    assert response.status_code == 400 and "TIMESTAMPS" in response.text


def test_30_shutdown_does_not_wait_for_idle_connections(tmp_path):
    with Server(tmp_path, [], ["--exit-timeout-secs", "3600"]) as server:
        idle = socket.create_connection(("127.0.0.1", server.ports["http"]))
        idle.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert idle.recv(4096).startswith(b"HTTP/1.1 200")

        server.process.terminate()

        wait_until(lambda: server.process.poll() is not None, "the server has exited")
        assert server.process.returncode == 0
        idle.close()

"""A gateway in front of two nodes."""

import json

import grpc
import pytest

from harness import (
    Client,
    Server,
    ensemble,
    grpc_request,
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
from harness.launch import HOST, free_port
from harness.remotes import EACH, NUMBERS, model_spans, remote

ONE, ROW = {"IN": ints([1])}, {"IN": ints([[1]])}
CALLS_FAR = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        given = {"inputs": request.inputs(), "parameters": request.parameters()}
        return [pb_utils.InferenceRequest(model_name="probe", **given).exec()]
"""
NODE_MODELS = [
    scale("double", 2),
    probe("probe"),
    probe(
        "one_waits",
        "max_batch_size: 1 dynamic_batching { default_queue_policy { max_queue_size: 1 } }",
    ),
    probe(
        "sequences",
        "max_batch_size: 4 sequence_batching { max_sequence_idle_microseconds: 60000000 }",
    ),
    EACH,
    python_model(
        "floods",
        NUMBERS + "model_transaction_policy { decoupled: true }",
        """
        import threading

        def flood(sender):
            while not sender.is_cancelled():
                tensor = pb_utils.Tensor("OUT", np.ones(10_000, np.int32))
                sender.send(pb_utils.InferenceResponse([tensor]))

        class TritonPythonModel:
            def execute(self, requests):
                threading.Thread(target=flood, args=[requests[0].get_response_sender()]).start()
        """,
    ),
]


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with (
        Server(tmp_path_factory.mktemp("node"), NODE_MODELS) as first,
        Server(tmp_path_factory.mktemp("node"), NODE_MODELS) as second,
    ):
        yield first, second


@pytest.fixture(scope="module")
def server(tmp_path_factory, nodes):
    models = [remote(model.name, nodes) for model in NODE_MODELS] + [
        remote("by_name", [f"localhost:{nodes[0].ports['grpc']}"], remote_model="double"),
        remote("declared", [f"{HOST}:{free_port()}", nodes[0]], NUMBERS, remote_model="double"),
        python_model(
            "calls_far", inp("IN", "INT32", [-1]) + out("REPORT", "STRING", [1]), CALLS_FAR
        ),
        ensemble(
            "pipeline",
            NUMBERS,
            step("each", {"IN": "IN"}, {"OUT": "one"}),
            step("double", {"IN": "one"}, {"OUT": "OUT"}),
        ),
    ]
    with Server(tmp_path_factory.mktemp("gateway"), models) as server:
        wait_until(lambda: _has_reached_both(server), "both nodes take requests")
        yield server


def _has_reached_both(server):
    return all(server.metric("clearspan_endpoints_up", model=m.name) == 2 for m in NODE_MODELS)


def endpoint_of(server, id):
    return model_spans(server.trace(id))[0]["attributes"]["clearspan.model.instance"]


def node_of(server, nodes, id):
    return next(node for node in nodes if node.address["grpc"] == endpoint_of(server, id))


@pytest.mark.parametrize("model", ["double", "by_name", "declared"])
def test_a_unary_call(client, model):
    assert client.infer(model, {"IN": ints([1, 2])}).lists() == {"OUT": [2, 4]}


def test_tensors_come_from_the_remotes_config(server, nodes):
    for model in ("one_waits", "each"):
        ours, theirs = (s.http.get(f"/v2/models/{model}/config").json() for s in (server, nodes[0]))

        for key in ("input", "output", "max_batch_size"):
            assert ours[key] == theirs[key]
        assert ours["model_transaction_policy"]["decoupled"] == (model == "each")


def test_a_streaming_ensemble_of_remote_steps(stream):
    stream.send("pipeline", {"IN": ints(range(50))})

    assert [m.outputs["OUT"] for m in stream.finish()] == [[2 * n] for n in range(50)]


def test_the_requests_options_travel_along(grpc_client):
    options = {"request_id": "mine", "timeout": 60_000_000, "parameters": {"mood": "calm"}}

    report = grpc_client.infer("probe", ONE, **options).report

    assert (report["id"], report["timeout"]) == ("mine", 60_000_000)
    assert report["parameters"] == {"mood": "calm"}


@pytest.mark.parametrize("model", ["double", "each"])
def test_the_nodes_trace_is_a_child_of_the_gateways(server, nodes, model):
    id = f"traced-{model}"
    server.http.post(f"/v2/models/{model}/generate_stream", json={"id": id, "IN": [1]})

    ours, theirs = server.trace(id), node_of(server, nodes, id).trace(id)

    execute = next(span for span in ours["spans"] if span["name"] == "execute")
    assert theirs["trace_id"] == ours["trace_id"]
    assert theirs["spans"][0]["parent_id"] == execute["span_id"]


def test_a_nodes_finding_keeps_its_code_and_its_line(server, nodes):
    body = {"inputs": [json_tensor("IN", ints([1]))], "parameters": {"raise": "boom"}}

    response = server.http.post("/v2/models/probe/infer", json=body)

    error = response.json()
    assert (response.status_code, error["code"]) == (500, "execute_raised")
    assert "RuntimeError: boom" in error["error"] and error["error"].count("clearspan why") == 1
    assert "probe/1/model.py:" in error["context"]["where"]
    node = node_of(server, nodes, error["span_id"])
    assert node.trace(error["context"]["remote_span_id"])["code"] == "execute_raised"


def test_an_error_in_a_stream_comes_after_its_responses(stream):
    stream.send("each", {"IN": ints([1, -1])})

    first, error = stream.finish()

    assert first.outputs == {"OUT": [1]} and "negative" in error.error


@pytest.mark.parametrize("model", ["probe", "each"])
def test_cancellation_reaches_the_nodes_model(stream, gate, model):
    stream.send(model, ONE, gate.parameters)
    gate.wait_for("entered")

    stream.call.cancel()

    assert gate.wait_for("cancelled")


def test_a_deadline_reaches_the_node(server, nodes, gate):
    request = grpc_request("probe", ONE, gate.parameters, id="hurried")

    with pytest.raises(grpc.RpcError) as caught:
        server.stub.ModelInfer(request, timeout=3)

    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED and gate.wait_for("cancelled")
    root = node_of(server, nodes, "hurried").trace("hurried")["spans"][0]
    assert 0 < root["attributes"]["clearspan.request.deadline_ns"] < 3.1e9


def test_a_reader_that_stops_holds_the_node_back(server, nodes, stream):
    stream.send("floods", ONE, id="unread")
    stream.read()
    node, counts = node_of(server, nodes, "unread"), []

    def has_stopped():
        counts.append(node.trace("unread")["responses"])
        return len(counts) > 25 and counts[-1] == counts[-25]

    wait_until(has_stopped, "the node's model waits")
    assert counts[-1] < 5000
    for _ in range(counts[-1] + 1):
        assert not stream.read().error


def test_requests_go_to_the_node_with_the_fewest(server, http_client, gate):
    held = http_client.submit("probe", ONE, parameters=gate.parameters, request_id="held")
    gate.wait_for("entered")

    others = {http_client.infer("probe", ONE).report["instance"] for _ in range(6)}
    gate.open()

    assert len(others) == 1 and held.result().report["instance"] not in others


def test_a_request_that_one_node_refuses_goes_to_the_other(server, nodes, http_client, gate):
    with Client(nodes[0], "http") as direct:
        held = direct.submit("one_waits", ROW, parameters=gate.parameters)
        gate.wait_for("entered")
        waiting = direct.submit("one_waits", ROW)
        nodes[0].wait_queued("one_waits", 1)

        for number in range(2):
            http_client.infer("one_waits", ROW, request_id=f"moved{number}")
        gate.open()
        held.result(), waiting.result()

    spans = [model_spans(server.trace(f"moved{number}"))[0] for number in range(2)]
    retries = [e["attributes"] for span in spans for e in span["events"] if e["name"] == "retry"]
    assert {"endpoint": nodes[0].address["grpc"], "code": "queue_full"} in retries


def test_a_models_own_refusal_is_not_retried(server, nodes, http_client):
    before = sum(node.statistics("probe")["execution_count"] for node in nodes)

    with rejected(503, naming="asked to fail"):
        http_client.infer("probe", ONE, parameters={"fail": "UNAVAILABLE"})

    assert sum(node.statistics("probe")["execution_count"] for node in nodes) == before + 1


def test_a_cancelled_request_lets_no_later_one_of_its_sequence_overtake(server, nodes, gate):
    def send(name, **parameters):
        request = grpc_request("sequences", ROW, {"sequence_id": 77, **parameters}, id=name)
        call = server.stub.ModelInfer.future(request, 30)
        wait_until(lambda: name in str(server.debug("traces", status="running")), f"{name} is open")
        return call

    first = send("held-first", sequence_start=True, **gate.parameters)
    gate.wait_for("entered")
    second, third = send("given-up"), send("sent-last", sequence_end=True)
    second.cancel()
    wait_until(lambda: "given-up" in str(server.debug("traces", status="cancelled")), "it is over")

    waiting = server.trace("sent-last")
    gate.open()
    assert "clearspan.model.instance" not in model_spans(waiting)[0]["attributes"]
    assert first.result().outputs and third.result().outputs


def test_a_sequence_stays_on_one_node_and_in_order(stream):
    for number in range(10):
        for id in (1, 2):
            flags = {"sequence_start": number == 0, "sequence_end": number == 9}
            stream.send("sequences", {"IN": ints([[number]])}, {"sequence_id": id, **flags})

    reports = [json.loads(message.outputs["REPORT"][0][0]) for message in stream.finish()]

    for id in (1, 2):
        own = [report for report in reports if report["correlation_id"] == id]
        assert len(own) == 10 and len({report["instance"] for report in own}) == 1
        assert [report["call"] for report in own] == sorted(report["call"] for report in own)
    assert len({report["instance"] for report in reports}) == 2


def test_generates_own_parameters_do_not_become_reserved_ones(server):
    body = {"IN": [1], "timeout": 30, "priority": "high", "kept": 1}

    report = json.loads(server.http.post("/v2/models/probe/generate", json=body).json()["REPORT"])

    assert (report["parameters"], report["timeout"]) == ({"kept": 1}, 0)


def test_a_model_that_waits_for_a_remote_one_queues_its_other_requests(server, grpc_client, gate):
    first = grpc_client.submit("calls_far", ONE, parameters=gate.parameters)
    gate.wait_for("entered")
    second = grpc_client.submit("calls_far", ONE)
    server.wait_queued("calls_far", 1)
    gate.open()

    assert [list(answer.result().lists()) for answer in (first, second)] == [["REPORT"]] * 2

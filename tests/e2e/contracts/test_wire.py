"""What every reply promises: ids, the form of errors, `traceparent`, and who may use /debug."""

import re
import sqlite3
import stat
from contextlib import closing
from urllib.parse import quote

import grpc
import msgspec
import pytest
from google.rpc import error_details_pb2, status_pb2

from clearspan.storage.packing import unpack
from harness import (
    NUMBERS,
    Server,
    Stream,
    grpc_request,
    ints,
    json_tensor,
    python_model,
    wait_until,
)

ONE = {"IN": ints([1])}
TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"

MODELS = [
    python_model(
        "plain",
        NUMBERS,
        """
        import json

        class TritonPythonModel:
            def execute(self, requests):
                print("a private line")
                if message := json.loads(requests[0].parameters()).get("raise"):
                    raise RuntimeError(message)
                values = requests[0].inputs()[0].as_numpy()
                return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", values)])]
        """,
    ),
    python_model(
        "twice",
        NUMBERS + "model_transaction_policy { decoupled: true }",
        """
        class TritonPythonModel:
            def execute(self, requests):
                sender, values = requests[0].get_response_sender(), np.ones(1, np.int32)
                for _ in range(2):
                    sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("OUT", values)]))
                error = pb_utils.InferenceResponse(error=pb_utils.TritonError("no third"))
                sender.send(error, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        """,
    ),
]


def post(server, model="plain", headers=None, values=(1,), **fields):
    body = {"inputs": [json_tensor("IN", ints(values))], **fields}
    return server.http.post(f"/v2/models/{model}/infer", json=body, headers=headers)


def failing(server, message="boom", **fields):
    return post(server, parameters={"raise": message}, **fields)


def ids_over(protocol, server, traceparent=None):
    headers = {"traceparent": traceparent} if traceparent else {}
    if protocol == "grpc":
        request = grpc_request("plain", ONE)
        _, call = server.stub.ModelInfer.with_call(request, metadata=tuple(headers.items()))
        got = dict(call.trailing_metadata())
    elif protocol == "infer":
        got = post(server, headers=headers).headers
    else:
        got = server.http.post(f"/v2/models/plain/{protocol}", json={"IN": [1]}, headers=headers)
        got = got.headers
    return got["x-trace-id"], got["x-span-id"]


protocols = pytest.mark.parametrize("protocol", ["infer", "generate", "generate_stream", "grpc"])


@protocols
def test_a_reply_names_its_trace_and_its_root_span(server, protocol):
    trace_id, span_id = ids_over(protocol, server)

    trace = server.trace(span_id)
    root, model, *stages = trace["spans"]
    assert re.fullmatch("[0-9a-f]{32}/[0-9a-f]{16}", f"{trace_id}/{span_id}")
    assert (trace["trace_id"], root["span_id"], root["parent_id"]) == (trace_id, span_id, None)
    assert (model["parent_id"], model["attributes"]["clearspan.model"]) == (span_id, "plain")
    assert [stage["name"] for stage in stages] == ["queue", "execute"]
    assert trace.keys() >= {"schema", "trace_id", "findings", "spans"}
    for span in trace["spans"]:
        assert span.keys() >= {"name", "attributes", "events", "links"}
        assert root["start_ns"] <= span["start_ns"] <= span["end_ns"] <= root["end_ns"]
        assert span["status"] == "ok"


@protocols
@pytest.mark.parametrize("flags", ["01", "00"])
def test_an_incoming_traceparent_is_the_parent_even_if_unsampled(server, protocol, flags):
    trace_id, span_id = ids_over(protocol, server, f"00-{TRACE_ID}-{PARENT_ID}-{flags}")

    assert trace_id == TRACE_ID and span_id != PARENT_ID
    assert server.trace(span_id)["spans"][0]["parent_id"] == PARENT_ID


@pytest.mark.parametrize(
    "header",
    [
        "nonsense",
        f"00-{'0' * 32}-{PARENT_ID}-01",
        f"00-{TRACE_ID}-{'0' * 16}-01",
        f"ff-{TRACE_ID}-{PARENT_ID}-01",
        f"00-{TRACE_ID.upper()}-{PARENT_ID}-01",
        f"00-{TRACE_ID}-{PARENT_ID}-01-more",
    ],
)
def test_an_invalid_traceparent_starts_a_new_trace(server, header):
    trace_id, span_id = ids_over("infer", server, header)

    assert trace_id not in (TRACE_ID, "0" * 32)
    assert server.trace(span_id)["spans"][0]["parent_id"] is None


def test_each_request_of_a_stream_is_a_trace_linked_to_the_streams(server):
    with Stream(server, [("traceparent", f"00-{TRACE_ID}-{PARENT_ID}-01")]) as stream:
        for id in "ab":
            stream.send("twice", ONE, id=id)
        messages = stream.finish()

    trace_ids = {TRACE_ID}
    for id in "ab":
        first, second, error = (m.response.parameters for m in messages if m.id == id)
        assert "span_id" not in second
        assert (first["trace_id"], first["span_id"]) == (error["trace_id"], error["span_id"])
        trace = server.trace(first["span_id"].string_param)
        assert trace["spans"][0]["links"] == [{"trace_id": TRACE_ID, "span_id": PARENT_ID}]
        trace_ids.add(first["trace_id"].string_param)
    assert len(trace_ids) == 3


def test_an_http_error_has_its_cause_on_one_line_and_no_traceback(server):
    response = failing(server, "first\nsecond\x1b[2J")

    error = response.json()
    assert error.keys() == {"error", "code", "hint", "context", "trace_id", "span_id"}
    assert [error["trace_id"], error["span_id"]] == [
        response.headers[name] for name in ("x-trace-id", "x-span-id")
    ]
    assert error["error"].isprintable() and "RuntimeError: first second" in error["error"]
    assert error["error"].endswith(f"(clearspan why {error['span_id']})")
    assert "Traceback" not in response.text
    assert "Traceback" in server.trace(error["span_id"])["findings"][0]["traceback"]


def test_a_refused_request_is_recorded_too(server):
    for response in (
        post(server, "absent"),
        server.http.post("/v2/models/plain/infer", content="{"),
    ):
        trace = server.trace(response.headers["x-span-id"])

        assert (trace["status"], trace["code"]) == ("error", response.json()["code"])


@pytest.mark.parametrize("message", ["boom", "x" * 50_000, "日本語" * 9000, "% \n" * 9000])
def test_a_grpc_error_fits_in_trailers_that_clients_keep(server, message):
    with pytest.raises(grpc.RpcError) as caught:
        server.stub.ModelInfer(grpc_request("plain", ONE, {"raise": message}))

    line, trailers = caught.value.details(), dict(caught.value.trailing_metadata())
    packed = trailers.pop("grpc-status-details-bin")
    info = error_details_pb2.ErrorInfo()
    status_pb2.Status.FromString(packed).details[0].Unpack(info)
    on_the_wire = len(quote(line, safe="".join(set(map(chr, range(0x21, 0x7F))) - {"%"})))
    others = sum(len(key) + len(value) + 32 for key, value in trailers.items())
    assert line.endswith(f"(clearspan why {trailers['x-span-id']})")
    assert on_the_wire <= 1024
    assert on_the_wire + len(packed) * 4 / 3 + others + 256 < 6 * 1024
    assert (info.reason, info.metadata["model"]) == ("execute_raised", "plain")
    assert info.metadata["hint"] and info.metadata["span_id"] == trailers["x-span-id"]


def test_every_kind_of_id_finds_the_request(server):
    headers = post(server, id="order 17/é").headers
    span_id, trace_id = headers["x-span-id"], headers["x-trace-id"]

    for id in (span_id, trace_id, span_id[:10], trace_id[:10], quote("order 17/é", safe="")):
        assert server.trace(id)["span_id"] == span_id


def test_of_several_matches_failed_comes_first_and_then_newest(server):
    post(server, id="again")
    newest = post(server, id="again").headers["x-span-id"]
    assert server.trace("again")["span_id"] == newest

    failed = failing(server, id="again").headers["x-span-id"]
    post(server, id="again")

    trace = server.trace("again")
    assert (trace["span_id"], trace["more_matches"]) == (failed, 3)


def test_findings_are_counted_by_place_and_not_by_message(server):
    failing(server)
    (before,) = server.findings("execute_raised")

    trace_id = failing(server, "another message").headers["x-trace-id"]

    (after,) = server.findings("execute_raised")
    assert after.keys() >= {"code", "severity", "message", "hint", "context"}
    assert (after["count"], after["trace_id"]) == (before["count"] + 1, trace_id)
    assert [event["event"] for event in server.log_events()].count("execute_raised") == 1


def test_a_local_caller_without_the_token_gets_no_logs_or_tracebacks(server):
    span_id = failing(server).headers["x-span-id"]

    for path in (f"traces/{span_id}", "findings"):
        response = server.http.get(f"/debug/{path}")
        assert "execute_raised" in response.text
        assert "a private line" not in response.text and "Traceback" not in response.text
    assert "a private line" in str(server.trace(span_id))


@pytest.mark.parametrize("path", ["findings", "traces", "traces/again", "captures/0", "ports"])
@pytest.mark.parametrize(
    "headers",
    [
        {"host": "models.example"},
        {"x-forwarded-for": "192.0.2.1"},
        {"forwarded": "for=192.0.2.1"},
        {"host": "models.example", "authorization": "Bearer wrong"},
    ],
)
def test_anyone_else_needs_the_token(server, path, headers):
    with_token = headers | {"authorization": f"Bearer {server.token}"}

    assert server.http.get(f"/debug/{path}", headers=headers).status_code == 401
    assert server.http.get(f"/debug/{path}", headers=with_token).status_code in (200, 404)


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
def test_the_debug_api_is_read_only(server, method):
    headers = {"authorization": f"Bearer {server.token}"}

    assert server.http.request(method, "/debug/traces", headers=headers).status_code == 405


def test_the_generated_token_is_private_and_a_given_one_replaces_it(server, tmp_path):
    mode = (server.directory / "config/clearspan/debug-token").stat().st_mode
    assert stat.S_IMODE(mode) == 0o600 and server.token not in server.log()

    with Server(tmp_path, [], env={"CLEARSPAN_DEBUG_TOKEN": "chosen"}) as other:
        headers = {"host": "models.example", "authorization": "Bearer chosen"}
        assert other.http.get("/debug/findings", headers=headers).status_code == 200
        assert not (tmp_path / "config").exists()


def test_no_tensor_value_is_stored_unless_capture_is_on(server):
    value = 0x5EC2E7A1
    span_id = failing(server, values=[value] * 4).headers["x-span-id"]

    assert str(value) not in str(server.trace(span_id)) + server.log()
    state = server.directory / ".clearspan"
    with closing(sqlite3.connect(state / "traces.sqlite")) as db:
        query = "SELECT records FROM bodies WHERE instr(keys, ?)"
        (packed,) = wait_until(lambda: db.execute(query, [span_id.encode()]).fetchone(), "stored")
    stored = msgspec.msgpack.encode(unpack(packed))
    assert span_id.encode() in stored and ints([value]).tobytes() not in stored
    assert {file.name.partition(".")[0] for file in state.iterdir()} == {"traces", "history"}

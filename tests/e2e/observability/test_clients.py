"""A request's client and IDs on every front end, and where an operator sees them."""

import json
import re
from uuid import uuid4

import grpc
import pytest

from e2e.llm.test_openai_wire import mirror
from harness import Server, Stream, grpc_request, ints, json_tensor, scale, wait_until
from harness.collector import Collector

ONE = {"IN": ints([1])}
NAMED, UNNAMED = {"authorization": "Bearer first-key"}, {"authorization": "Bearer second-key"}
TIMING = re.compile(r"queue;dur=([\d.]+), execute;dur=([\d.]+), total;dur=([\d.]+)")


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    directory = tmp_path_factory.mktemp("clients")
    (directory / "keys").write_bytes("first-key  # Zoë\r\nsecond-key\r\n".encode("utf-8-sig"))
    flags = [
        f"--api-key-file={directory / 'keys'}",
        "--client-header=X-Tenant",
        "--client-baggage-key=tenant",
        "--client-openai-user",
        "--metrics-max-clients=50",
        "--access-log",
        "--server-timing",
    ]
    models = [scale("double", 2), mirror("mirror")]
    with Server(directory, models, flags, env=collector.env) as server:
        yield server


def infer(server, headers, **fields):
    body = {"inputs": [json_tensor("IN", ONE["IN"])], **fields}
    return server.http.post("/v2/models/double/infer", json=body, headers=headers)


def generate(server, headers):
    return server.http.post("/v2/models/double/generate", json={"IN": [1]}, headers=headers)


def generate_stream(server, headers):
    return server.http.post("/v2/models/double/generate_stream", json={"IN": [1]}, headers=headers)


def completion(server, headers, **fields):
    body = {"model": "mirror", "prompt": "Hi", **fields}
    return server.http.post("/v1/completions", json=body, headers=headers)


def unary(server, headers):
    call = server.stub.ModelInfer.future(grpc_request("double", ONE), metadata=[*headers.items()])
    call.exception()
    return call


def streamed(server, headers):
    with Stream(server, [*headers.items()]) as stream:
        stream.send("double", ONE)
        try:
            stream.finish()
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.UNAUTHENTICATED


HTTP_FRONT_ENDS = [infer, generate, generate_stream, completion]
FRONT_ENDS = [*HTTP_FRONT_ENDS, unary, streamed]


def client_of(server, id):
    return server.trace(id)["spans"][0]["attributes"].get("clearspan.request.client")


def access_line(server, span_id):
    def lines():
        events = server.log_events()
        return [e for e in events if e["event"] == "request" and e["span_id"] == span_id]

    (line,) = wait_until(lines, "the request is logged")
    return line


@pytest.mark.parametrize("send", FRONT_ENDS)
@pytest.mark.parametrize(
    ("headers", "client", "status"),
    [
        (NAMED | {"x-tenant": "shop"}, "shop", "ok"),
        (NAMED, "Zoë", "ok"),
        (UNNAMED | {"baggage": "tenant=caf%C3%A9"}, "café", "ok"),
        (UNNAMED, None, "ok"),
        ({"x-tenant": "shop"}, "shop", "error"),
    ],
    ids=["header", "key", "baggage", "nobody", "refused"],
)
def test_every_front_end_records_the_client_and_the_id(server, send, headers, client, status):
    id = str(uuid4())
    send(server, headers | {"x-request-id": id})

    assert (client_of(server, id), server.trace(id)["status"]) == (client, status)


def test_requests_with_the_same_head_each_have_the_client(server):
    replies = [infer(server, UNNAMED | {"x-tenant": name}) for name in "aabab"]

    assert [client_of(server, reply.headers["x-span-id"]) for reply in replies] == list("aabab")


@pytest.mark.parametrize(
    ("headers", "fields", "client"),
    [
        (UNNAMED, {"user": "jane\n"}, "jane"),
        (UNNAMED, {"user": "jane", "prompt": "long " * 100_000}, "jane"),
        (UNNAMED, {"user": "jane", "model": "missing"}, "jane"),
        (UNNAMED, {"user": ["jane"]}, None),
        (UNNAMED, {"user": "second-key"}, None),
        (NAMED, {"user": "jane"}, "Zoë"),
    ],
    ids=["plain", "large", "refused", "not-text", "secret", "named-key"],
)
def test_openais_user_names_a_client_that_has_no_other_name(server, headers, fields, client):
    reply = completion(server, headers, **fields)

    assert client_of(server, reply.headers["x-span-id"]) == client


def test_the_header_and_the_bodys_id_both_find_a_request(server):
    reply = infer(server, NAMED | {"x-request-id": "from-proxy"}, id="from-body")

    why = server.cli("why", "from-proxy", "--json")
    found = {server.trace(id)["span_id"] for id in ("from-proxy", "from-body")}
    assert found == {reply.headers["x-span-id"]} == {json.loads(why.stdout)["span_id"]}
    assert reply.json()["id"] == "from-body"


def test_the_header_does_not_become_the_responses_id(server):
    assert "id" not in infer(server, NAMED | {"x-request-id": "only-header"}).json()


def test_odd_text_stays_text_in_the_log_the_metrics_and_the_export(server, collector):
    reply = infer(server, NAMED | {"x-tenant": b'a"}\\ \xff\tb\xe2\x80\xae'})

    name = r'a"}\ \xff\tb\u202e'
    exported = collector.trace(reply.headers["x-trace-id"])
    label = name.replace("\\", "\\\\").replace('"', '\\"')
    sample = f'clearspan_client_requests_total{{client="{label}",model="double",outcome="ok"}} 1.0'
    assert access_line(server, reply.headers["x-span-id"])["client"] == name
    assert name in {span.attributes.get("clearspan.request.client") for span in exported}
    assert sample in server.scrape().text


def test_the_access_log_describes_a_request_and_a_refusal(server):
    served = access_line(server, infer(server, NAMED, id="mine").headers["x-span-id"])
    refused = access_line(server, infer(server, {}).headers["x-span-id"])

    expected = {"model": "double", "version": "1", "status": "200", "request_id": "mine"}
    assert served.items() >= (expected | {"input_bytes": 4, "output_bytes": 4}).items()
    assert 0 < served["execute_ms"] <= served["total_ms"]
    assert (refused["status"], refused["code"]) == ("401", "api_key_required")
    assert "first-key" not in server.log()


@pytest.mark.parametrize("send", [*HTTP_FRONT_ENDS, unary])
@pytest.mark.parametrize("headers", [NAMED, {}], ids=["served", "refused"])
def test_server_timing_splits_the_total(server, send, headers):
    reply = send(server, headers)

    fields = dict(reply.trailing_metadata()) if send is unary else reply.headers
    queue, execute, total = map(float, TIMING.fullmatch(fields["server-timing"]).groups())
    assert queue + execute <= total
    assert (execute > 0) == bool(headers)


def test_all_of_it_is_off_by_default(tmp_path):
    with Server(tmp_path, [scale("double", 2), mirror("mirror")]) as server:
        reply = completion(server, {"x-tenant": "shop", "baggage": "tenant=shop"}, user="jane")

        assert client_of(server, reply.headers["x-span-id"]) is None
        assert "server-timing" not in reply.headers
        assert "server-timing" not in dict(unary(server, {}).trailing_metadata())
        assert "clearspan_client_" not in server.scrape().text
    assert "request" not in {event["event"] for event in server.log_events()}

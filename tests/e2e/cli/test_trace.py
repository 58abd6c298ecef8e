"""`clearspan trace`, in a terminal and as OTLP."""

import base64
import json
import re

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from e2e.cli.shelf import TALKER, WAITER, ask_waiter, embed, place_of, run, run_json, speak


def bars(page):
    """The start of each line that has a bar, up to its time."""
    lines = (line for line in page.splitlines() if re.search("[█░▏]", line))
    return [re.sub(r" +[\d.]+ m?s .*", "", line) for line in lines]


def test_each_step_has_a_bar_its_tensors_and_its_logs(server):
    page = run(server, "trace", embed(server, "one two three"))

    assert bars(page) == ["request", "└ embed v1", "  ├ tokenizer v1", "  └ encoder v1"]
    assert "in      IDS INT32 [1,3] 12 B from tokenizer\n" in page
    assert "out     VECTOR FP32 [1,4] 16 B\n" in page
    assert re.search(r"log .* tokenizing one two three\n", page)


def test_a_call_to_another_model_nests_below_its_caller(server):
    page = run(server, "trace", ask_waiter(server))

    assert bars(page)[1:4] == ["└ waiter v1", "  └ embed v1", "    ├ tokenizer v1"]
    assert f"called  at repository/{place_of(WAITER, 'call.exec')}" in page


def test_a_long_stream_is_abridged_unless_all_is_asked_for(server):
    id = speak(server, 30)

    page, whole = run(server, "trace", id), run(server, "trace", id, "--all")

    assert "30 responses" in page
    assert "… 24 more\n" in page
    assert {"  ├ shouter v1 #0", "  ├ shouter v1 #29"} < set(bars(page))
    assert len(bars(page)) <= 6
    assert len(bars(whole)) == 33
    assert "#15 +" in whole
    assert re.search(rf"task `talk` done .*{place_of(TALKER, 'create_task')}", page)


def test_a_fault_shows_at_its_step_and_points_to_why(server):
    id = embed(server, "fail")

    page = run(server, "trace", id)

    assert re.search(r"error .* execute_raised\n", page)
    assert f"clearspan why {id[:8]}" in page


def test_json_is_the_debug_apis_document(server):
    id = embed(server, "one two")

    assert run_json(server, "trace", id[:10]) == server.trace(id)


def parse_otlp(text):
    """With the protocol's own messages. OTLP's JSON has ids in hex, and protobuf's in base64."""

    def convert(fields):
        for key in fields.keys() & {"traceId", "spanId", "parentSpanId"}:
            fields[key] = base64.b64encode(bytes.fromhex(fields[key])).decode()
        return fields

    request = ParseDict(json.loads(text, object_hook=convert), ExportTraceServiceRequest())
    return request.resource_spans[0].scope_spans[0].spans


def test_otlp_holds_the_same_tree_with_flat_attributes(server):
    id = embed(server, "fail")
    trace = server.trace(id)

    spans = parse_otlp(run(server, "trace", id, "--otlp"))

    assert [(s.span_id.hex(), s.parent_span_id.hex(), s.end_time_unix_nano) for s in spans] == [
        (span["span_id"], span["parent_id"] or "", span["end_ns"]) for span in trace["spans"]
    ]
    assert {span.trace_id.hex() for span in spans} == {trace["trace_id"]}
    assert spans[0].kind == spans[0].SPAN_KIND_SERVER
    step = next(span for span in spans if span.name == "tokenizer")
    assert step.status.code == step.status.STATUS_CODE_ERROR
    assert "raised ValueError" in step.status.message
    attributes = {pair.key: pair.value for pair in step.attributes}
    assert attributes["clearspan.inputs.0.name"].string_value == "TEXT"
    assert [v.int_value for v in attributes["clearspan.inputs.0.shape"].array_value.values] == [
        1,
        1,
    ]


def test_a_clients_mistake_is_not_an_error_of_the_servers_span(server):
    id = server.http.post("/v2/models/absent/infer", json={"inputs": []}).headers["x-span-id"]

    (span,) = parse_otlp(run(server, "trace", id, "--otlp"))

    assert span.status.code == span.status.STATUS_CODE_UNSET

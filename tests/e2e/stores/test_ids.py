"""Each kind of ID names its request, through a real server."""

import pytest

from e2e.stores.samples import PICKY, ask

MODELS = [PICKY]


def traceparent(trace_id):
    return f"00-{trace_id}-00f067aa0ba902b7-01"


def named_by(server, id):
    trace = server.trace(id)
    return trace["span_id"], trace["more_matches"]


def test_a_span_id_a_trace_id_their_prefixes_and_the_request_id(server):
    span_id = ask(server, id="order/17 ü")
    ask(server)
    trace_id = server.trace(span_id)["trace_id"]

    for id in (span_id, span_id.upper(), span_id[:8], trace_id, trace_id[:8], "order/17 ü"):
        assert named_by(server, id) == (span_id, 0)


@pytest.mark.parametrize("shared", [{"id": "a1" * 16}, {"traceparent": traceparent("b2" * 16)}])
def test_of_several_matches_failed_comes_first_and_then_newest(server, shared):
    id = shared.get("id", "b2" * 16)
    healthy = [ask(server, **shared) for _ in range(2)]
    assert named_by(server, id) == (healthy[1], 1)

    failed = [ask(server, -1, **shared) for _ in range(2)]
    ask(server, **shared)
    assert named_by(server, id) == (failed[1], 4)


def test_a_prefix_that_is_not_unique_says_how_many_more_it_names(server):
    ask(server, traceparent=traceparent("c3c3c3c3" + "1" * 24))
    newest = ask(server, traceparent=traceparent("c3c3c3c3" + "2" * 24))

    assert named_by(server, "c3c3c3c3") == (newest, 1)


def test_an_unknown_id_is_a_404(server):
    reply = server.http.get("/debug/traces/never-sent")

    assert (reply.status_code, reply.json()["code"]) == (404, "unknown_trace")

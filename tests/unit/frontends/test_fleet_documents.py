"""Several servers' findings and running requests, joined into one answer."""

from clearspan.analysis.running import rates_between
from clearspan.frontends.debug.fleet import Reply
from clearspan.frontends.debug.fleet_documents import merged_findings, merged_running
from clearspan.tracing.finding_counts import FindingCount
from clearspan.tracing.occurrences import Burst
from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from clearspan_engines.findings.catalogue.tensors import NAN_OUTPUT


def failure(text, count=1, at=1, span_id="", **context):
    finding = MODEL_ERROR(text, "", **{"model": "m", "version": "1"} | context)
    return FindingCount(finding, at, at, "", span_id, count, [Burst(at, at, count)])


def relayed(text, count=1, remote_span_id="unseen", **context):
    context = {"model": "alias", "failed_model": "m", "remote_span_id": remote_span_id} | context
    return failure(f"{text} (at 10.0.0.7:8001)", count, **context)


def merge(**servers):
    replies = [Reply(name, name, entries) for name, entries in servers.items()]
    return merged_findings(replies, private=False, with_bursts=True)["findings"]


def relays_by_message(findings):
    return {f["message"]: [(r["server"], r["count"]) for r in f["relayed_by"]] for f in findings}


def test_one_cause_on_two_servers_is_one_entry_with_the_latest_example():
    first, second = merge(
        a=[failure("row 7 is bad", 2, at=10, span_id="old"), failure("no weights", at=5)],
        b=[failure("row 9 is bad", 3, at=20, span_id="new")],
    )
    assert (first["count"], first["first_ns"], first["last_ns"]) == (5, 10, 20)
    assert first["bursts"] == [[10, 10, 2], [20, 20, 3]]
    assert (first["message"], first["span_id"]) == ("row 9 is bad", "new")
    assert first["servers"] == [{"server": "b", "count": 3}, {"server": "a", "count": 2}]
    assert second["servers"] == [{"server": "a", "count": 1}]


def test_a_relayed_error_is_counted_once_under_the_nodes_finding():
    (finding,) = merge(
        gateway=[relayed("row 7 is bad", 3, call_path=["chain", "alias"])],
        node=[failure("row 9 is bad", 3)],
    )
    assert (finding["count"], finding["servers"]) == (3, [{"server": "node", "count": 3}])
    assert finding["relayed_by"] == [
        {"server": "gateway", "count": 3, "models": ["alias", "chain"]}
    ]


def test_of_a_nodes_several_faults_each_gets_its_own_relays():
    findings = merge(
        gateway=[relayed("no weights", 2), relayed("***", 5, remote_span_id="abc")],
        node=[failure("no weights", 2), failure("too long", 5, span_id="abc"), failure("other")],
    )
    assert relays_by_message(findings) == {
        "no weights": [("gateway", 2)],
        "too long": [("gateway", 5)],
        "other": [],
    }


def test_an_error_from_a_node_outside_the_fleet_stays_listed():
    findings = merge(
        gateway=[relayed("no weights", where="model.py:3")],
        node=[failure("no weights", where="model.py:9"), failure("no weights", model="n")],
    )
    assert [finding["relayed_by"] for finding in findings] == [[], [], []]


def test_an_error_that_passed_two_gateways_is_one_fault():
    outer = relayed("no weights (at 10.0.0.7:8001)", model="outer", failed_model="alias")
    findings = merge(edge=[outer], middle=[relayed("no weights")], node=[failure("no weights")])
    assert relays_by_message(findings) == {"no weights": [("edge", 1), ("middle", 1)]}


def test_nan_that_a_gateway_sees_in_a_nodes_answer_is_the_nodes_warning():
    def nan(message, **context):
        return FindingCount(
            NAN_OUTPUT(message, "", model="m", tensor="Y", **context), 1, 1, count=1
        )

    findings = merge(gateway=[nan("got NaN", endpoint="n:1")], node=[nan("made NaN", where="x:1")])
    assert relays_by_message(findings) == {"made NaN": [("gateway", 1)]}


def running(server, ages=(), more=0, clock_secs=0, successes=0):
    counters = dict.fromkeys(("running", "queued", "failures", "success_ns", "queue_ns"), 0)
    body = {
        "clock_ns": clock_secs * 10**9,
        "requests": [{"server": server, "duration_ns": age} for age in ages],
        "more_requests": more,
        "models": [{"model": "m", "version": "1", "successes": successes} | counters],
    }
    return Reply(server, server, body)


def test_the_oldest_requests_of_the_fleet_are_listed_and_the_rest_counted():
    document = merged_running([running("a", [9, 2], more=4), running("b", [7, 5])], limit=2)
    assert [(r["server"], r["duration_ns"]) for r in document["requests"]] == [("a", 9), ("b", 7)]
    assert document["more_requests"] == 6


def test_each_servers_rate_uses_its_own_clock_and_a_newcomer_has_none_yet():
    earlier = [running("a", clock_secs=10), running("b", clock_secs=500, successes=10)]
    later = [
        running("a", clock_secs=12, successes=8),
        running("new", clock_secs=3, successes=9000),
        running("b", clock_secs=501, successes=13),
    ]
    rates = rates_between(merged_running(earlier, 1), merged_running(later, 1))
    assert {r["server"]: r["requests_per_s"] for r in rates} == {"a": 4, "b": 3, "new": None}

"""Which findings a request keeps, and how repeats of them are counted and logged."""

from types import SimpleNamespace

from clearspan.tracing.finding_counts import FindingCounts
from clearspan.tracing.recorder import Recorder
from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from clearspan_engines.findings.catalogue.requests import UNKNOWN_MODEL
from clearspan_engines.findings.catalogue.tensors import NAN_OUTPUT

MINUTE_NS = 60 * 10**9


def unknown(name):
    return UNKNOWN_MODEL(f"there is no model `{name}`", "")


def test_the_error_that_ends_a_request_is_kept_however_many_findings_came_first():
    logged = []
    log = SimpleNamespace(write=lambda _level, event, **_: logged.append(event))
    recorder = Recorder(log, lambda _: None)
    record = recorder.begin("http", "/infer", "m")
    for number in range(100):
        recorder.report(NAN_OUTPUT("it holds NaN", "", tensor=f"T{number}"), record)
        recorder.report(unknown(number), record)

    recorder.end(record, "500", last := MODEL_ERROR("it failed", ""))

    assert record.findings[-1] == record.error == last
    assert len(record.findings) < 50
    assert logged[-1] == recorder.finding_counts.newest_first()[0].finding.code == "model_error"


def test_messages_that_differ_only_in_their_figures_are_one_cause():
    counts = FindingCounts()
    texts = ["order 17 has 3 rows", "order 9f3a has 250 rows", "the order is empty"]

    assert [counts.add(MODEL_ERROR(text, ""), None, 0) for text in texts] == [True, False, True]


def test_invented_causes_flood_neither_the_list_nor_the_log_and_all_are_counted():
    counts = FindingCounts()

    logged = sum(counts.add(unknown(number), None, 0) for number in range(5000))

    entries = counts.newest_first()
    assert logged == len(entries) == 17
    assert sum(entry.count for entry in entries) == 5000
    assert "`" not in entries[0].finding.message
    assert counts.add(unknown("a new cause, after a quiet spell"), None, 2 * MINUTE_NS)

"""A muted warning is counted, and nothing more."""

from types import SimpleNamespace

import pytest

from clearspan.mute_rules import MuteRule, rule
from clearspan.tracing.mutes import Mutes
from clearspan.tracing.recorder import Recorder
from clearspan_engines.findings.catalogue.tensors import NAN_OUTPUT, SHAPE_MISMATCH

NAN = NAN_OUTPUT("it holds NaN", "", model="m", tensor="scores:0")


@pytest.fixture
def recorder():
    logged, kept = [], []
    recorder = Recorder(
        SimpleNamespace(write=lambda *words, **_: logged.append(words)), kept.append
    )
    recorder.mutes = Mutes([rule("nan_output:m"), rule("shape_mismatch")])
    recorder.logged, recorder.kept = logged, kept
    return recorder


@pytest.mark.parametrize(
    ("text", "is_muted"),
    [
        ("nan_output", True),
        ("nan_output:m", True),
        ("nan_output:m:scores:0", True),
        (" nan_output : * : scores:0 ", True),
        ("nan_output:m:*", True),
        ("stall", False),
        ("nan_output:m2", False),
        ("nan_output:m:scores", False),
        ("nan_output:*:other", False),
    ],
)
def test_a_rule_names_a_code_and_perhaps_a_model_and_a_tensor(text, is_muted):
    assert Mutes([rule(text)]).covers(NAN) is is_muted


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("nan_outptu", "did you mean `nan_output`"),
        ("*:m", "`clearspan explain` lists them"),
        ("nan_output,stall", "repeat the flag"),
        ("nan_output:bert*", "cannot be part of a name"),
    ],
)
def test_a_rule_that_would_mute_nothing_is_refused(text, advice):
    with pytest.raises(ValueError, match=advice):
        rule(text)


def test_a_new_config_replaces_its_own_models_rules_only():
    mutes = Mutes()
    mutes.set_for_model("m", [MuteRule("nan_output", "m")])
    mutes.set_for_model("other", [])
    assert mutes.covers(NAN)
    assert not mutes.covers(NAN.with_context(model="other"))

    mutes.set_for_model("m", [])

    assert not mutes.covers(NAN)


def test_a_muted_warning_counts_once_a_request_and_leaves_no_other_mark(recorder):
    for _ in range(3):
        record = recorder.begin("http", "/infer", "m")
        assert not any(recorder.report(NAN, record) for _ in range(5))
        recorder.end(record, "200")
    recorder.report_alone(NAN)

    (entry,) = recorder.finding_counts.newest_first()
    assert (entry.count, entry.finding.severity, entry.finding.context["muted"]) == (
        4,
        "info",
        True,
    )
    assert [(each.outcome, each.findings, each.events) for each in recorder.kept] == [
        ("ok", None, None)
    ] * 3
    assert recorder.logged == []


def test_an_error_is_never_muted(recorder):
    record = recorder.begin("http", "/infer", "m")

    assert recorder.report(SHAPE_MISMATCH("it has the wrong shape", "", model="m"), record)
    assert recorder.logged == [("error", "shape_mismatch")]


def test_a_warning_that_is_no_longer_muted_is_logged_as_new(recorder):
    recorder.report_alone(NAN)
    recorder.mutes = Mutes()
    recorder.report_alone(NAN)

    assert recorder.logged == [("warning", "nan_output")]
    assert [entry.count for entry in recorder.finding_counts.newest_first()] == [1, 1]

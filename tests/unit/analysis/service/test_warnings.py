"""The warnings that stand beside a diagnosis are those of the build that serves."""

from clearspan.analysis.service.warnings import standing_warnings
from clearspan.analysis.service.window import Window
from clearspan.tracing.changes import Change
from clearspan.tracing.finding_counts import FindingCount
from clearspan.tracing.mutes import as_muted
from clearspan_engines.findings.catalogue.tensors import NAN_OUTPUT

WARNING = NAN_OUTPUT("it holds NaN", "", model="m")


def is_shown(at, *, loads, span_id="request", finding=WARNING):
    changes = [Change("load", ns, "a", "m", span_id=f"load at {ns}") for ns in loads]
    entry = FindingCount(finding, at, at, span_id=span_id, count=1)
    return bool(standing_warnings([entry], {"m"}, changes, Window(100, 200)))


def test_a_warning_must_be_in_the_window_and_after_the_latest_load():
    assert [is_shown(at, loads=[0]) for at in (50, 150, 250)] == [False, True, False]
    assert not is_shown(150, loads=[0, 160])


def test_a_loads_own_warning_stands_until_the_next_load():
    assert is_shown(9, loads=[10], span_id="load at 10")
    assert not is_shown(9, loads=[10, 20], span_id="load at 10")


def test_muted_warnings_and_those_of_other_models_are_left_out():
    assert not is_shown(150, loads=[], finding=as_muted(WARNING))
    assert not is_shown(150, loads=[], finding=WARNING.with_context(model="other"))

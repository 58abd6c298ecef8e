"""When the responses of a client's stream count as growing without bound."""

from clearspan.detectors.growth_across_calls import GrowthAcrossCalls
from clearspan_engines.findings.catalogue.tensors import RUNAWAY_GROWTH
from harness.scripted_model import finished_call, signature

STREAM = signature(outputs=["OUT", "STEADY"], decoupled=True)
DOUBLING = [{"OUT": [0] * 2**index, "STEADY": 0} for index in range(10)]


def growing(call):
    return [finding.context["tensor"] for finding in GrowthAcrossCalls().inspect(call)]


def test_an_output_that_doubles_is_reported_once():
    assert growing(finished_call(STREAM, *DOUBLING)) == ["OUT"]


def test_cumulative_output_is_healthy_however_long_the_stream():
    assert growing(finished_call(STREAM, *({"OUT": [0] * n} for n in range(1, 500)))) == []


def test_growth_that_a_worker_has_reported_is_not_reported_again():
    assert growing(finished_call(STREAM, *DOUBLING, findings=[RUNAWAY_GROWTH("", "")])) == []


def test_only_a_stream_is_inspected():
    assert not GrowthAcrossCalls().applies_to(signature())

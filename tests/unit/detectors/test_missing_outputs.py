"""When a response that lacks an output is worth a warning."""

import pytest

from clearspan.detectors.missing_outputs import MissingOutputs
from clearspan_engines.findings.catalogue.tensors import OUTPUT_UNDECLARED
from clearspan_engines.protocol.frames import Options
from harness.scripted_model import finished_call, signature

TWO_OUTPUTS = signature(outputs=["X", "Y"])


def missing(call):
    return [finding.context["tensor"] for finding in MissingOutputs().inspect(call)]


def test_an_output_that_was_left_out_is_a_warning_that_points_at_its_declaration():
    (finding,) = MissingOutputs().inspect(finished_call(TWO_OUTPUTS, {"X": 1}))

    assert (finding.code, finding.severity) == ("output_missing", "warning")
    assert (finding.context["tensor"], finding.context["declared_at"]) == ("Y", "m/config.pbtxt:1")


def test_only_the_outputs_that_the_client_asked_for_are_expected():
    assert missing(finished_call(TWO_OUTPUTS, {"X": 1, "Y": 2})) == []
    assert missing(finished_call(TWO_OUTPUTS, {"X": 1}, outputs=("X",))) == []


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (TWO_OUTPUTS, Options(parameters={"mode": "short"})),
        (TWO_OUTPUTS, Options(sequence_id=1)),
        (signature(outputs=["X", "Y"], optional=["IN"]), Options()),
    ],
)
def test_a_client_that_had_choices_is_owed_only_what_it_named_or_else_something(model, options):
    assert missing(finished_call(model, {"X": 1}, options=options)) == []
    assert missing(finished_call(model, {"X": 1}, options=options, outputs=("X", "Y"))) == ["Y"]
    assert missing(finished_call(model, {}, options=options)) == ["X", "Y"]


def test_a_misspelt_output_is_not_reported_a_second_time():
    misspelt = OUTPUT_UNDECLARED("it sent `y`", "")

    assert missing(finished_call(TWO_OUTPUTS, {"X": 1}, findings=[misspelt])) == []


def test_a_stream_may_leave_outputs_out():
    assert not MissingOutputs().applies_to(signature(decoupled=True))

"""What a model does around each detector of a finished call."""

from clearspan.detectors.base import CallDetector
from clearspan.models import model
from clearspan_engines.findings.catalogue.tensors import OUTPUT_MISSING
from harness import ensemble, step
from harness.memory_gateway import NUMBERS


class Broken(CallDetector):
    def inspect(self, call):
        raise KeyError("oops")


class Eager(CallDetector):
    def inspect(self, call):
        yield OUTPUT_MISSING("something is off", "look").with_severity("warning")


def test_a_finding_names_its_model_and_a_bug_spoils_neither_it_nor_the_answer(gateway, monkeypatch):
    bugs, found = [], []
    monkeypatch.setattr(model, "CALL_DETECTORS", [Broken(), Eager()])
    monkeypatch.setattr(gateway.recorder, "report_bug", bugs.append)
    monkeypatch.setattr(gateway.recorder, "report", lambda finding, *_: found.append(finding))
    (worker,) = gateway.load("m")

    caller = gateway.send("m", 4)
    worker.finish()

    assert caller.results == [40]
    assert [type(bug) for bug in bugs] == [KeyError]
    assert [finding.context for finding in found] == [{"model": "m", "version": "1"}]


def test_an_ensemble_is_inspected_once_and_its_steps_are_not(gateway, monkeypatch):
    inspected = []

    class Listing(CallDetector):
        def inspect(self, call):
            inspected.append(call.model.name)
            return ()

    monkeypatch.setattr(model, "CALL_DETECTORS", [Listing()])
    (worker,) = gateway.load("m")
    gateway.assemble(ensemble("over", NUMBERS, step("m", {"IN": "IN"}, {"OUT": "OUT"})))

    caller = gateway.send("over", 4)
    worker.finish()

    assert caller.results == [40]
    assert inspected == ["over"]

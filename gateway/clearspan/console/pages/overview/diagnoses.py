"""Diagnoses a few models on each visit, starting with those most likely to have a problem."""

from collections.abc import Mapping
from concurrent.futures import wait
from typing import NamedTuple

from ....readers.base import ReadError
from ....tracing.schema import Document
from ...deferred import secs_left
from ...recent_answers import RecentAnswers
from ...visit import Visit

# This page is the slowest for a browser to draw, so it has less time than the others to wait.
_BUDGET_SECS = 0.25


class DiagnosisRound(NamedTuple):
    """How far the diagnoses have come. Both tables are keyed by model."""

    done: dict[str, Document]
    failed: dict[str, ReadError]
    total: int

    @property
    def remaining(self) -> int:
        return self.total - len(self.done) - len(self.failed)


def diagnose_some(
    visit: Visit,
    answers: RecentAnswers,
    inventory: Mapping[str, Document],
    groups: Mapping[str, Document],
) -> DiagnosisRound:
    """Diagnose as many models as there is time for, and return all the diagnoses at hand."""
    # The history has only requests that have ended, and so it may not know a model that hangs.
    stalled = [
        name
        for name, model in inventory.items()
        if any(worker["state"] == "stalled" for worker in model["workers"])
    ]
    by_suspicion = sorted(groups, key=lambda model: _suspicion(groups[model]), reverse=True)
    models = dict.fromkeys([*stalled, *by_suspicion])
    for model in answers.due(visit, list(models)):
        wait_secs = secs_left(visit, _BUDGET_SECS)
        # A diagnosis that began now would only compete with the drawing of the page.
        if not (wait_secs or visit.part):
            break
        if not wait([answers.of_model(visit, "diagnosis", model)], wait_secs).done:
            break  # The diagnosis goes on, and the page asks again.
    known = {model: answer for model, answer in answers.known(visit).items() if model in models}
    failed = {model: answer for model, answer in known.items() if isinstance(answer, ReadError)}
    done = {model: answer for model, answer in known.items() if isinstance(answer, dict)}
    return DiagnosisRound(done, failed, len(models))


def _suspicion(group: Document) -> tuple[bool, bool, int]:
    p90s_ns = [stretch["p90_ns"] for stretch in group["trend"] if stretch["count"]]
    has_changed = p90s_ns[-1] > 2 * min(p90s_ns) or group["errors"] > group["count"] / 100
    return has_changed, bool(group["direct"]), group["count"] * group["mean_ns"]

"""Records what the present configs answer, and checks another plan against that as `verify` does.

One server runs both sides, and each switch is a reload. So the search compares a plan with the
record, and only in the outputs that the present configs repeat. If others vary from run to run, the
proposal is also judged against live answers, from which `judge` learns their noise.
"""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .. import wording
from ..replay.differences import Tolerance, word_difference
from ..replay.traffic import Case
from ..verify.judging import Judgement, Runner, compare_outcomes, judge
from ..verify.outcomes import Outcome
from .rig import PlanRefusedError

# This sends cases to the plan that is being served, so many at a time.
SendCases = Callable[[Sequence[Case], int], list[list[Outcome]]]

_MAX_SEQUENCE_REQUESTS = 32
_MIN_CASES = 4
_STATE_PROBE_CASES = 8
_ROUNDS_OF_CLIENTS = 2


@dataclass
class AnswerRecord:
    """The cases that succeed with the present configs, and their answers when sent one by one."""

    tolerance: Tolerance
    cases: list[Case] = field(default_factory=list)
    failed: int = 0  # This counts the cases that were left out because they fail.
    # These are the outputs that vary from run to run. None stands for whether a request fails.
    unsteady: set[str | None] = field(default_factory=set)
    _outcomes: dict[int, list[Outcome]] = field(default_factory=dict)  # The key is a case's `id`.

    @property
    def latencies_secs(self) -> list[float]:
        return [each.latency_ns / 1e9 for of_case in self._outcomes.values() for each in of_case]

    def record(self, cases: list[Case], send: SendCases, secs: float, most_secs: float) -> None:
        """Send a sample of the cases, for about `secs`. Raises PlanRefusedError if all fail."""
        # A request that failed on the live server may crash or hang a worker here too.
        healthy = [c for c in cases if all(request.call.status != "error" for request in c)]
        chosen = healthy or cases
        self.failed = len(cases) - len(chosen)
        began, error = time.monotonic(), ""
        for whole in random.Random(0).sample(chosen, len(chosen)):
            case = whole[:_MAX_SEQUENCE_REQUESTS]
            (outcomes,) = send([case], 1)
            if failure := next((each.error for each in outcomes if each.error), ""):
                self.failed, error = self.failed + 1, error or failure
            else:
                self.cases.append(case)
                self._outcomes[id(case)] = outcomes
            if time.monotonic() - began > (secs if len(self.cases) >= _MIN_CASES else most_secs):
                break
        if not self.cases:
            raise PlanRefusedError(f"no captured request succeeds. The first failed with: {error}")

    def learn_noise(self, send: SendCases, concurrency: int) -> None:
        """Send the cases to the present configs again, at once, and note what varies."""
        cases = self.cases[: _ROUNDS_OF_CLIENTS * concurrency]
        for case, outcomes in zip(cases, send(cases, concurrency), strict=True):
            for old, new in zip(self._outcomes[id(case)], outcomes, strict=True):
                found = compare_outcomes(old, new, self.tolerance)
                self.unsteady |= {key for key, each in found.items() if each.beyond_tolerance}

    def depends_on_history(self, send: SendCases, restart: Callable[[], None]) -> bool:
        """Tell state from noise: only state gives the recorded answers again after a restart."""
        cases = self.cases[:_STATE_PROBE_CASES]

        def count_changed() -> int:
            return sum(
                any(map(self._differ, self._outcomes[id(case)], outcomes))
                for case, outcomes in zip(cases, send(cases, 1), strict=True)
            )

        if not self.unsteady or count_changed() <= len(cases) / 2:
            return False
        restart()
        return not count_changed()

    def are_all_alike(self) -> bool:
        """Whether every request has the same answer, so that swapped rows would not show."""
        first, *others = (each for of_case in self._outcomes.values() for each in of_case)
        return not any(self._differ(first, each) for each in others)

    def check(self, send: SendCases, concurrency: int) -> Judgement:
        """Compare the answers of the plan that is being served with the record."""
        cases = self._enough_cases(concurrency)

        def recorded(cases: Sequence[Case]) -> list[list[Outcome]]:
            return [self._outcomes[id(case)] for case in cases]

        def candidate(cases: Sequence[Case]) -> list[list[Outcome]]:
            return [
                list(map(self._steady_part, self._outcomes[id(case)], outcomes))
                for case, outcomes in zip(cases, send(cases, concurrency), strict=True)
            ]

        return judge(cases, recorded, candidate, self.tolerance, chunk=len(cases))

    def check_live(self, original: Runner, proposal: Runner, concurrency: int) -> Judgement:
        cases = self._enough_cases(concurrency)
        return judge(cases, original, proposal, self.tolerance, chunk=len(cases))

    def _enough_cases(self, concurrency: int) -> list[Case]:
        """Repeat the cases until they fill batches. Two copies of a sequence would share an ID."""
        singles = [case for case in self.cases if not case[0].call.options.sequence_id]
        missing = max(0, _ROUNDS_OF_CLIENTS * concurrency - len(self.cases))
        return self.cases + (singles * math.ceil(missing / max(1, len(singles))))[:missing]

    def _differ(self, old: Outcome, new: Outcome) -> bool:
        found = compare_outcomes(old, new, self.tolerance)
        return any(each.beyond_tolerance for each in found.values())

    def _steady_part(self, old: Outcome, new: Outcome) -> Outcome:
        """Return `new`, or `old` if they differ only in what varies anyway."""
        if not self.unsteady:
            return new
        found = compare_outcomes(old, new, self.tolerance)
        changed = {key for key, each in found.items() if each.beyond_tolerance}
        return old if changed <= self.unsteady else new


def describe_differences(judgement: Judgement) -> str:
    """Say how many answers differ and how the first does, or return "" if none does."""
    if not judgement.different:
        return ""
    first = next(iter(judgement.differing[0].differences.values()))
    total = wording.counted(judgement.compared, "answer")
    return f"{judgement.different} of {total} changed: {word_difference(first)}"

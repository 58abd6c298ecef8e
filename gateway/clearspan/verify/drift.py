"""Checks that the baseline still answers as the server did when the requests were captured.

It does not if its files were edited in place. Then it is no longer what is being served.
"""

from collections.abc import Sequence

from ..replay.comparison import compare_outputs
from ..replay.differences import Tolerance, compare_responses
from ..replay.traffic import CapturedRequest, Case
from .judging import Judgement, Runner
from .outcomes import Outcome, replay_options


class DriftWatch:
    """A runner that passes cases to the baseline's, and compares its answers with the captured."""

    def __init__(self, baseline: Runner, tolerance: Tolerance) -> None:
        self._baseline = baseline
        self._tolerance = tolerance
        # This has, for each request, the outputs that differed. None stands for a new error.
        self._drifted: dict[int, set[str | None]] = {}

    def __call__(self, cases: Sequence[Case]) -> list[list[Outcome]]:
        ran = self._baseline(cases)
        for case, outcomes in zip(cases, ran, strict=True):
            for request, options, outcome in zip(case, replay_options(case), outcomes, strict=True):
                call = request.call
                # The first release did not record a call's error, but only that it was blamed.
                has_failed = call.error or (call.blamed and not request.capture.is_complete)
                is_comparable = not has_failed and options.flags == call.options.flags
                if is_comparable and id(call) not in self._drifted:
                    self._drifted[id(call)] = self._compare(request, outcome)
        return ran

    def count(self, judgement: Judgement) -> int:
        """Count the requests that drifted in an output which is otherwise steady."""
        noisy = judgement.noisy_outputs
        return sum(bool(outputs - noisy) for outputs in self._drifted.values())

    def _compare(self, request: CapturedRequest, outcome: Outcome) -> set[str | None]:
        call = request.call
        if outcome.error:
            return {None}
        if call.responses is not None:
            found = compare_responses(call.responses, outcome.responses, self._tolerance)
            return {each.tensor for each in found if each.beyond_tolerance}
        # Only checksums are left, and the rounding of another batch would change them too.
        calls = [*request.capture.calls(), *request.capture.shared]
        if call.missed_responses or any(each.mates for each in calls):
            return set()
        return set(compare_outputs(call, outcome.responses, self._tolerance)["differing_outputs"])

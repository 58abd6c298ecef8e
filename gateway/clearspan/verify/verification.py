"""Runs a whole verification: starts both sides, compares them, and explains a difference."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from clearspan_engines.findings.catalogue.workers import WORKER_CRASHED, WORKER_HUNG
from clearspan_engines.findings.finding import name_list

from .. import wording
from ..replay.differences import Tolerance
from ..replay.errors import ReplayError
from ..replay.traffic import CapturedTraffic, Case
from ..tracing.schema import Document
from .drift import DriftWatch
from .folders import (
    ModelFolders,
    lay_over,
    named_version,
    not_on_this_machine,
    present_folders,
    with_earlier_version,
)
from .judging import Judgement, judge
from .private_side import private_side
from .report import new_warnings, verification_document
from .sides import SendOptions, Side, server_side
from .steps import find_divergences
from .targets import ServerTarget, Target

_CASES_PER_CLIENT = 4
_MAX_USUAL_CONCURRENCY = 8

Plan = ModelFolders | ServerTarget


@dataclass(frozen=True)
class Verification:
    """One comparison of a candidate with a baseline, which by default is the present models."""

    traffic: CapturedTraffic
    served: Mapping[str, list[int]]  # These are the live server's versions, if it is known.
    baseline: Target | None
    candidate: Target
    tolerance: Tolerance
    options: SendOptions
    progress: Callable[[str, float, float], None]

    @property
    def _pipeline(self) -> list[str]:
        return list(dict.fromkeys([self.traffic.model, *self.traffic.latest_calls()]))

    def run(self) -> Document:
        """Return the report. Raises ReplayError if the sides cannot be compared."""
        notes = list(self.traffic.notes)
        cases = self._safe_cases(notes)
        plans = self._plans()
        with ExitStack() as stack:
            # The candidate starts first, since it is the one that may not load.
            candidate = self._open("candidate", plans[1], stack)
            sides = self._open("baseline", plans[0], stack), candidate
            drift = DriftWatch(partial(sides[0].run, other=candidate), self.tolerance)
            judgement = judge(
                cases,
                drift,
                partial(candidate.run, other=sides[0]),
                self.tolerance,
                chunk=self._chunk(),
                on_progress=self._show_round,
                should_stop=lambda: any(side.is_given_up for side in sides),
            )
            notes += _stopped_early(sides, judgement, sum(map(len, cases)))
            notes += _dropped_versions(sides, judgement)
            _require_an_answer(judgement)
            notes += self._notes(plans, judgement, drift.count(judgement))
            warnings = []
            if judgement.different:
                warnings = new_warnings(*sides)
                self.progress("Finding the first step that differs", 0, 0)
            examined = find_divergences(judgement.differing, sides, self.tolerance, self._chunk())
            document = verification_document(self.traffic.model, judgement, examined, sides, notes)
        return document | {"new_warnings": warnings, "concurrency": self.options.concurrency}

    def _safe_cases(self, notes: list[str]) -> list[Case]:
        """Leave out the cases that took a worker down, since they would fail those after them."""
        fatal = (WORKER_CRASHED.name, WORKER_HUNG.name)
        cases = [c for c in self.traffic.cases if not any(each.call.error in fatal for each in c)]
        if left_out := len(self.traffic.cases) - len(cases):
            count = wording.counted(left_out, "capture")
            notes.append(f"left out: {count} whose worker crashed or hung, which `replay` can send")
        if not cases:
            raise ReplayError("In every captured request a worker crashed or hung. Use `replay`.")
        return cases

    def _plans(self) -> tuple[Plan, Plan]:
        base = present_folders(self.traffic, self.served)
        if self.baseline is not None and not isinstance(self.baseline, ServerTarget):
            base = lay_over(base, self.baseline, self._pipeline)
        candidate = self.candidate
        plan: Plan = (
            candidate
            if isinstance(candidate, ServerTarget)
            else lay_over(base, candidate, self._pipeline)
        )
        if self.baseline is None and (version := named_version(base, candidate)):
            base = with_earlier_version(base, version.model, version.version)
        plans = self.baseline if isinstance(self.baseline, ServerTarget) else base, plan
        for each in plans:
            if isinstance(each, ModelFolders) and self.traffic.model not in each.directories:
                raise ReplayError(not_on_this_machine(self.traffic.model))
        return plans

    def _open(self, role: str, plan: Plan, stack: ExitStack) -> Side:
        if isinstance(plan, ServerTarget):
            return server_side(plan.url, self.traffic.model, self.options)
        self.progress(f"Loading the {role}", 0, 0)
        try:
            return stack.enter_context(private_side(plan, self._pipeline, self.options))
        except ReplayError as error:
            error.add_note(f"The {role}, {plan.label}, does not load.")
            raise

    def _chunk(self) -> int:
        return 1 if self.options.concurrency == 1 else self.options.concurrency * _CASES_PER_CLIENT

    def _show_round(self, rounds: int, done: int, total: int) -> None:
        activity = "Sending the requests in doubt again" if rounds else "Comparing the answers"
        self.progress(activity, done, total)

    def _notes(self, plans: tuple[Plan, Plan], judgement: Judgement, drifted: int) -> Iterator[str]:
        """Yield what qualifies the verdict. Raises ReplayError if it would mislead."""
        baseline, candidate = plans
        is_same = (
            isinstance(baseline, ModelFolders)
            and isinstance(candidate, ModelFolders)
            and baseline.serves_same_files(candidate, self._pipeline)
        )
        drift = f"{drifted:,} of the requests are no longer answered as they were when captured"
        if is_same and drifted:
            raise ReplayError(
                f"The candidate is the baseline's own folder, so nothing can differ. Yet {drift}. "
                "If the files were edited in place, give --baseline with a copy of the old ones, "
                "or with the URL of the server that still runs them."
            )
        if is_same:
            yield "both sides ran the same files"
        if drifted:
            yield f"on the baseline, {drift}; its files, its data or its machine may have changed"
        if isinstance(candidate, ModelFolders) and candidate.borrowed:
            yield f"the candidate lacks {name_list(candidate.borrowed)}, and may use the baseline's"
        if all(each.baseline.error for each in judgement.requests):
            yield "no outputs were compared, since only failures were captured; use --capture 5%"


def usual_concurrency(traffic: CapturedTraffic) -> int:
    """Return how many requests to send at once, so that they share batches if the originals did."""
    requests = (request for case in traffic.cases for request in case)
    mates = (len(call.mates) for request in requests for call in request.capture.calls())
    return min(1 + max(mates), _MAX_USUAL_CONCURRENCY)


def _stopped_early(sides: tuple[Side, Side], judgement: Judgement, total: int) -> Iterator[str]:
    """Yield why some requests were not sent. Raises ReplayError if the others all agree."""
    for side in sides:
        if side.is_given_up and judgement.compared < total:
            why = (
                f"{total - judgement.compared:,} of the requests were not sent, since so many "
                f"crashed or hung a worker of {side.label}; if it is only slow, raise --timeout"
            )
            if not judgement.different:
                raise ReplayError(f"{why}.")
            yield why


def _dropped_versions(sides: tuple[Side, Side], judgement: Judgement) -> Iterator[str]:
    """Yield a warning of versions that clients may be asking for, and the candidate lacks."""
    baseline, candidate = sides
    calls = (each.request.call for each in judgement.requests)
    dropped = {
        call.version
        for call in calls
        if baseline.serves_as_earlier(call)
        and call.version not in (candidate.versions(call.model) or [call.version])
    }
    for version in sorted(dropped):
        yield (
            f"the candidate does not serve version {version}, so clients that ask for it would "
            "fail; its requests went to the latest version of each side"
        )


def _require_an_answer(judgement: Judgement) -> None:
    """Refuse to call two sides equal because both are broken, as when they lack a library."""
    requests = judgement.requests
    if all(each.baseline.error and each.candidate.error for each in requests):
        for each in requests:
            if each.request.call.answers.count and not each.request.call.blamed:
                raise ReplayError(
                    "Every request fails on both sides, though not when it was captured: "
                    f"{each.baseline.error}"
                )

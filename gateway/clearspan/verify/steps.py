"""Finds the step of a pipeline at which two sides begin to differ.

Each call below a request is sent alone to both sides, with the inputs that it had on the baseline.
So a step that only passes on another's difference agrees, and the sides need only speak KServe.
A model that calls others is blamed only if all that it called agree.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from clearspan_engines.findings.catalogue.lifecycles import EXECUTE_RAISED, MODEL_ERROR
from clearspan_engines.protocol.frames import SEQUENCE_START

from ..replay.differences import TensorDifference, Tolerance
from ..replay.traffic import CapturedRequest, Case
from ..storage.captures import Capture, CapturedCall
from .judging import RequestEvidence, judge
from .sides import Side

_MAX_EXAMINED = 30
_RAISED_BY_MODELS = (MODEL_ERROR.name, EXECUTE_RAISED.name)


@dataclass(frozen=True)
class Divergence:
    """A model that answers the same inputs differently, in one request."""

    model: str
    difference: TensorDifference
    origin: RequestEvidence  # This is the request, whose own difference this explains.


def find_divergences(
    differing: Sequence[RequestEvidence], sides: tuple[Side, Side], tolerance: Tolerance, chunk: int
) -> list[list[Divergence]]:
    """Compare the steps of some differing requests, and give each one's divergences."""
    baseline, candidate = (partial(one.run, other=other) for one, other in (sides, sides[::-1]))
    origins = _choose(differing)
    origin_of: dict[int, RequestEvidence] = {}
    cases: list[Case] = []
    for origin in origins:
        (outcomes,) = baseline([origin.case])
        calls = [
            below
            for request, outcome in zip(origin.case, outcomes, strict=True)
            for below in _calls_below(request, sides[0].capture_of(outcome))
            if all(side.serves(below.call.model) for side in sides)
        ]
        origin_of |= {id(below): origin for below in calls}
        cases += _step_cases(calls)
    # A model's calls go together, so that they can share batches again.
    cases.sort(key=lambda case: case[0].call.model)
    steps = judge(cases, baseline, candidate, tolerance, chunk=chunk).differing
    return [
        _divergences(origin, [step for step in steps if origin_of[id(step.request)] is origin])
        for origin in origins
    ]


def _choose(differing: Sequence[RequestEvidence]) -> list[RequestEvidence]:
    """Choose the gravest request and others spread over the whole, with one of a sequence."""
    stride = math.ceil(len(differing) / _MAX_EXAMINED) or 1
    gravest = sorted(differing, key=lambda each: each.gravity)[-1:]
    return list({id(each.case): each for each in [*differing[::stride], *gravest]}.values())


def _calls_below(request: CapturedRequest, fresh: Capture | None) -> list[CapturedRequest]:
    """List the calls that a request led to, in order.

    `fresh` is the baseline's capture of it. That is better than the original, which may be from
    older code, and may have only one call of each model.
    """
    capture = fresh or request.capture
    below = capture.calls_below(fresh.request if fresh else request.call)
    below = [call for call in below if not call.kept_in]
    return [CapturedRequest(call, capture) for call in sorted(below, key=lambda c: c.start_ns)]


def _step_cases(calls: Sequence[CapturedRequest]) -> list[Case]:
    """Group the calls below a case's requests, so that a stateful step gets its whole sequence."""
    cases: list[list[CapturedRequest]] = []
    sequences: dict[tuple[str, int | str], list[CapturedRequest]] = defaultdict(list)
    for request in calls:
        options = request.call.options
        key = request.call.model, options.sequence_id
        if options.flags & SEQUENCE_START or not (options.sequence_id and sequences[key]):
            sequences[key] = []
            cases.append(sequences[key])
        sequences[key].append(request)
    return [tuple(case) for case in cases]


def _divergences(origin: RequestEvidence, steps: list[RequestEvidence]) -> list[Divergence]:
    """Name the models that cause a request's difference, the earliest first."""
    blamed = sorted(
        (each for each in steps if _is_own_fault(each, origin)),
        key=lambda each: each.request.call.start_ns,
    )
    calls = [each.request.call for each in blamed]
    found = {}
    for each in blamed:
        model = each.request.call.model
        if model not in found and not any(_is_below(call, model) for call in calls):
            found[model] = Divergence(model, _first_difference(each), origin)
    own = Divergence(origin.request.call.model, _first_difference(origin), origin)
    return list(found.values()) or [own]


def _is_own_fault(step: RequestEvidence, origin: RequestEvidence) -> bool:
    """Leave out a step that takes other inputs in the candidate.

    Such a step refuses the old call, though the whole request succeeds.
    """
    is_refused = step.candidate.error and step.candidate.code not in _RAISED_BY_MODELS
    return bool(origin.candidate.error or not is_refused)


def _is_below(call: CapturedCall, model: str) -> bool:
    return model in call.callers and call.model != model


def _first_difference(evidence: RequestEvidence) -> TensorDifference:
    return next(iter(evidence.differences.values()))

"""Decides which requests two sides answer differently, beyond rounding and the baseline's noise.

A round sends each case to the baseline, to the candidate twice, and to the baseline again. The
baseline's two answers show its noise. The order lets nothing that drifts with time, or with the
number of requests, look like a change. Only the sizes of differences are kept, never tensors.

A difference beyond the tolerance counts in two cases:

- It is *unprecedented*: the baseline never showed anything like it in that output, in any request.
- It is *persistent*: each of the candidate's answers is further from the baseline than the baseline
  ever was from itself, in that request.

One round can show either by chance, so requests in doubt are sent again until that is ruled out.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from ..replay.differences import TensorDifference, Tolerance, compare_responses
from ..replay.traffic import CapturedRequest, Case
from .outcomes import Outcome

# A runner sends cases to one side, and returns an outcome for each request of each.
Runner = Callable[[Sequence[Case]], list[list[Outcome]]]
# This maps an output's name to how it differs. The key None is for how the request ended.
Differences = dict[str | None, TensorDifference]
# This gives the largest and the mean gap of each kind of noise in one output.
_NoiseSizes = dict[str, tuple[float, float]]

# A persistent difference is this many times the noise, and an unprecedented one this many.
_PERSISTENT_MARGIN = 2
_UNPRECEDENTED_MARGIN = 1000
# Chance is ruled out by this many unprecedented differences in an output, or by this many requests
# whose differences all persist through a further round. With fewer, the rounds go on to a limit.
_ENOUGH = 10
_MAX_PERSISTENT_ROUNDS = 8
_MAX_ROUNDS = 24  # Rare noise looks unprecedented for longer.
# Noise of one kind also explains a difference of these kinds.
_EXPLAINS = {"responses": ("shape", "values"), "shape": ("values",)}


@dataclass
class RequestEvidence:
    """All that the rounds have shown of one request."""

    request: CapturedRequest
    case: Case
    baseline: Outcome  # These two are without their responses.
    candidate: Outcome
    noise: list[Differences] = field(default_factory=list)
    changes: list[Differences] = field(default_factory=list)
    # This is the verdict: the differences that count, of which that of the ending is first.
    differences: Differences = field(default_factory=dict)

    @property
    def gravity(self) -> tuple[bool, bool, float]:
        return max(map(gravity_of, self.differences.values()))

    @property
    def is_intermittent(self) -> bool:
        """Whether the candidate sometimes gave the baseline's answer after all."""
        return any(not _beyond_tolerance(each) for each in self.changes)

    @property
    def is_excused_by_noise(self) -> bool:
        return not self.differences and any(map(_beyond_tolerance, self.changes))


@dataclass(frozen=True)
class Judgement:
    """The evidence on each request, in the order of the cases."""

    requests: list[RequestEvidence]

    @property
    def compared(self) -> int:
        return len(self.requests)

    @property
    def differing(self) -> list[RequestEvidence]:
        return [each for each in self.requests if each.differences]

    @property
    def noisy_outputs(self) -> set[str | None]:
        return {key for each in self.requests for noise in each.noise for key in noise}

    @property
    def different(self) -> int:
        return len(self.differing)


def judge(
    cases: Sequence[Case],
    baseline: Runner,
    candidate: Runner,
    tolerance: Tolerance,
    *,
    chunk: int = 1,
    on_progress: Callable[[int, int, int], None] = lambda rounds, done, total: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Judgement:
    """Compare two sides. A runner gets `chunk` cases at a time, and may send them at once."""
    evidence: dict[int, list[RequestEvidence]] = {}
    in_doubt = list(range(len(cases)))
    suspects: Counter[str | None] = Counter()
    for rounds in range(_MAX_ROUNDS):
        for start in range(0, len(in_doubt), chunk):
            on_progress(rounds, start, len(in_doubt))
            numbers = in_doubt[start : start + chunk]
            sent = [cases[number] for number in numbers]
            runs = [run(sent) for run in (baseline, candidate, candidate, baseline)]
            for number, *outcomes in zip(numbers, *runs, strict=True):
                _add_round(evidence.setdefault(number, []), cases[number], outcomes, tolerance)
            if should_stop():
                break
        requests = [each for of_case in evidence.values() for each in of_case]
        unprecedented = _decide(requests)
        before, suspects = suspects, Counter(key for each in requests for key in each.differences)
        open_keys = {key for key in suspects if 0 < unprecedented[key] < _ENOUGH}
        if rounds + 1 < _MAX_PERSISTENT_ROUNDS:
            open_keys |= {
                key
                for key in suspects
                if not (unprecedented[key] or before[key] == suspects[key] >= _ENOUGH)
            }
        in_doubt = [
            number
            for number, of_case in evidence.items()
            if any(open_keys & each.differences.keys() for each in of_case)
        ]
        if not in_doubt or should_stop():
            break
    return Judgement(requests)


def compare_outcomes(before: Outcome, after: Outcome, tolerance: Tolerance) -> Differences:
    """Compare two outcomes. Errors differ only by their codes, as each server has its words."""
    codes_differ = before.code and after.code and before.code != after.code
    if bool(before.error) != bool(after.error) or codes_differ:
        return {None: TensorDifference("", "error", before=before.error, after=after.error)}
    if before.timed_out or after.timed_out:  # How far a stream had come by then is chance.
        return {}
    found = compare_responses(before.responses, after.responses, tolerance)
    return {difference.tensor: difference for difference in found}


def gravity_of(difference: TensorDifference) -> tuple[bool, bool, float]:
    """Order differences: a new error is the gravest, then a change of layout, then of values."""
    is_new_error = difference.kind == "error" and bool(difference.after)
    return is_new_error, difference.kind != "values", difference.max_abs or difference.share


def _add_round(
    evidence: list[RequestEvidence], case: Case, runs: list[list[Outcome]], tolerance: Tolerance
) -> None:
    for index, (old, new, new_again, old_again) in enumerate(zip(*runs, strict=True)):
        if index == len(evidence):
            first = replace(old, responses=[]), replace(new, responses=[])
            evidence.append(RequestEvidence(case[index], case, *first))
        evidence[index].noise.append(compare_outcomes(old, old_again, tolerance))
        evidence[index].changes += [
            compare_outcomes(old, new, tolerance),
            compare_outcomes(old_again, new_again, tolerance),
        ]


def _beyond_tolerance(differences: Differences) -> Differences:
    return {key: each for key, each in differences.items() if each.beyond_tolerance}


def _decide(requests: list[RequestEvidence]) -> Counter[str | None]:
    """Give each request its verdict, and count each output's unprecedented differences."""
    all_noise = _largest(noise for each in requests for noise in each.noise)
    counts: Counter[str | None] = Counter()
    for evidence in requests:
        own_noise = _largest(evidence.noise)
        changes = [_beyond_tolerance(each) for each in evidence.changes]
        keys = dict.fromkeys(key for each in changes for key in each)
        evidence.differences = {}
        for key in sorted(keys, key=lambda key: key is not None):
            # A pair in which one side failed says nothing of the outputs.
            pairs = [each.get(key) for each in changes if key is None or None not in each]
            unprecedented, persistent = (
                [each for each in pairs if each and _exceeds(each, noise[key], margin)]
                for noise, margin in (
                    (all_noise, _UNPRECEDENTED_MARGIN),
                    (own_noise, _PERSISTENT_MARGIN),
                )
            )
            counts[key] += len(unprecedented)
            if unprecedented or len(persistent) == len(pairs):
                evidence.differences[key] = (unprecedented or persistent)[0]
    return counts


def _largest(noises: Iterable[Differences]) -> dict[str | None, _NoiseSizes]:
    largest: dict[str | None, _NoiseSizes] = defaultdict(dict)
    for key, noise in (item for each in noises for item in each.items()):
        known, sizes = largest[key].get(noise.kind, (0, 0)), _sizes(noise)
        largest[key][noise.kind] = max(known[0], sizes[0]), max(known[1], sizes[1])
    return largest


def _sizes(difference: TensorDifference) -> tuple[float, float]:
    """Return the largest and the mean gap. What has no size, such as text, is infinitely far."""
    if difference.max_abs is None or difference.mean_abs is None:
        return math.inf, math.inf
    return difference.max_abs, difference.mean_abs


def _exceeds(change: TensorDifference, noise: _NoiseSizes, margin: float) -> bool:
    if any(change.kind in _EXPLAINS.get(kind, ()) for kind in noise):
        return False
    sizes = zip(_sizes(change), noise.get(change.kind, (0, 0)), strict=True)
    return any(gap > margin * usual for gap, usual in sizes)

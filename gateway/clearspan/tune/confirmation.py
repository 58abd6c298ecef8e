"""Measures a proposal again, in turns with the original, and says whether its gain is real.

The search took the best of many noisy measurements, so its own figure is too good. Here the two
plans run in pairs, in the order BA AB BA, which cancels a drift and halves the reloads.
"""

import math
import statistics
from contextlib import suppress
from dataclasses import dataclass, field, replace

from .knobs import KnobPlan
from .rig import Measurement, OutOfTimeError, Rig

MIN_SPEEDUP = 1.1  # A smaller gain is not worth a change.
_SURE_SPEEDUP = 1.05  # The gain's 95% confidence interval must lie above this.
_OBVIOUS_SPEEDUP = 1.5
# Two pairs can agree by chance, so the noise is never taken to be lower than this.
_MIN_NOISE = 0.04
# These are the two-sided 95% points of Student's t, by the number of pairs.
_STUDENT_T = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57}


@dataclass
class Confirmation:
    """Measurements of the original and of the proposal. Those at one index were neighbours."""

    before: list[Measurement] = field(default_factory=list)
    after: list[Measurement] = field(default_factory=list)

    @property
    def speedup(self) -> float:
        return typical(self.after).rate / typical(self.before).rate

    def bounds(self) -> tuple[float, float]:
        """Return the least and the most that the speedup is likely to be."""
        if len(self.before) < 2:
            return 0.0, math.inf
        gains = [math.log(b.rate / a.rate) for a, b in zip(self.before, self.after, strict=True)]
        noise = max(_MIN_NOISE, statistics.stdev(gains))
        margin = _STUDENT_T[len(gains)] * noise / math.sqrt(len(gains))
        mean = statistics.fmean(gains)
        return math.exp(mean - margin), math.exp(mean + margin)

    @property
    def is_faster(self) -> bool:
        if not self.before:
            return False
        worst_case = min(each.rate for each in self.after) / max(each.rate for each in self.before)
        is_sure = self.bounds()[0] >= _SURE_SPEEDUP and self.speedup >= MIN_SPEEDUP
        return is_sure or worst_case >= _OBVIOUS_SPEEDUP


def confirm(rig: Rig, original: KnobPlan, proposal: KnobPlan, concurrency: int) -> Confirmation:
    """Measure pairs until the answer is clear, or the time is up. Raises PlanRefusedError."""
    result = Confirmation()
    with suppress(OutOfTimeError):
        for pair in range(max(_STUDENT_T)):
            order = (original, proposal) if pair % 2 else (proposal, original)
            measured = {plan: rig.measure(plan, concurrency) for plan in order}
            result.before.append(measured[original])
            result.after.append(measured[proposal])
            if (pair and result.is_faster) or result.bounds()[1] < MIN_SPEEDUP:
                break
    return result


def typical(measurements: list[Measurement]) -> Measurement:
    """Combine measurements of one plan: medians, but the most memory and the most errors."""
    return replace(
        max(measurements, key=lambda each: each.error_share),
        rate=statistics.median(each.rate for each in measurements),
        p50_ns=statistics.median(each.p50_ns for each in measurements),
        p99_ns=statistics.median(each.p99_ns for each in measurements),
        memory_bytes=max(each.memory_bytes for each in measurements),
    )

"""Warns when requests spend most of their time waiting for batches that do not fill."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic_ns

from clearspan_engines.findings.catalogue.waste import BATCH_DELAY_WASTED
from clearspan_engines.findings.finding import Finding

from ..calls import Call
from ..wording import duration
from .base import InputFacts, ModelDetector, WatchedModel

_WINDOW_BATCHES = 100
_MIN_WAIT_NS = 5_000_000
# Without batching, N requests would take at most N times as long as their batch did. A wait that
# is this many times longer than that has cost more than batching could have saved.
_MIN_FACTOR = 2
_MIN_WASTEFUL_SHARE = 0.9


@dataclass
class _Totals:
    """The sums over a window's batches. A batch's wait is that of its oldest request."""

    batches: int = 0
    wasteful: int = 0
    requests: int = 0
    wait_ns: int = 0
    run_ns: int = 0


class WastedDelay(ModelDetector):
    """Counts the batches that sat out the whole delay beside a free instance, to no gain."""

    wants_batches = True

    @classmethod
    def applies_to(cls, model: WatchedModel) -> bool:
        delay_ns: int = 1000 * model.config.dynamic_batching.max_queue_delay_microseconds
        # A stream's work goes on after `execute` has returned, so what it costs is not known.
        return delay_ns >= _MIN_WAIT_NS and not model.signature.decoupled

    def __init__(self, model: WatchedModel) -> None:
        super().__init__(model)
        self._totals = _Totals()
        self._wasted: _Totals | None = None

    def observe(self, calls: Sequence[Call], left_out: InputFacts | None) -> None:
        step, totals = calls[0].step, self._totals
        if not step.begun_ns:  # The call was cancelled before it ran, so it has no times.
            return
        run_ns = (step.returned_ns or monotonic_ns()) - step.begun_ns
        totals.batches += 1
        totals.requests += len(calls)
        totals.wait_ns += step.batching_ns
        totals.run_ns += run_ns
        # Batches that are cut short by shapes have a finding of their own.
        if left_out is None and step.batch is not None and step.batch.reason == "delay_elapsed":
            least_ns = max(_MIN_WAIT_NS, _MIN_FACTOR * len(calls) * run_ns)
            totals.wasteful += step.batching_ns >= least_ns
        if totals.batches == _WINDOW_BATCHES:
            is_wasted = totals.wasteful >= _MIN_WASTEFUL_SHARE * totals.batches
            self._wasted, self._totals = totals if is_wasted else None, _Totals()

    def check(self, now_ns: int) -> Finding | None:
        totals, self._wasted = self._wasted, None
        if totals is None:
            return None
        delay_us = self.model.config.dynamic_batching.max_queue_delay_microseconds
        return BATCH_DELAY_WASTED(
            f"requests to model `{self.model.signature.model}` wait "
            f"{duration(totals.wait_ns / totals.batches)} beside a free instance, for batches that "
            f"then hold {totals.requests / totals.batches:.1f} of them and run in "
            f"{duration(totals.run_ns / totals.batches)}",
            f"lower `max_queue_delay_microseconds` from {delay_us}, or remove it; batches still "
            "form while the instances are busy",
            setting="max_queue_delay_microseconds",
            limit=delay_us,
        )

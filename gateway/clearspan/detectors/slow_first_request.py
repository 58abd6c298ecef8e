"""Warns when a model that has no warm-up runs its first request far more slowly than later ones.

The detector keeps the step of the first batch, and those of a few later batches that are like it.
It judges them on a tick, because a decoupled model may answer long after its batch has executed.
"""

from collections.abc import Sequence
from itertools import dropwhile
from statistics import median_low
from typing import NamedTuple

from clearspan_engines.findings.catalogue.requests import REQUEST_CANCELLED
from clearspan_engines.findings.catalogue.waste import SLOW_FIRST_REQUEST
from clearspan_engines.findings.finding import Finding

from ..calls import Call
from ..tracing.cold_starts import cold_start_ns
from ..tracing.records import Step
from ..tracing.waits import FIRST_USE_EVENT, has_event
from ..wording import duration
from .base import InputFacts, ModelDetector, WatchedModel
from .procfs import run_queue_wait_ns

# Merely touching a few hundred MiB for the first time can take half a second on a virtual machine.
_MIN_EXCESS_NS = 10**9
_MIN_FACTOR = 5
# Even a cost that grows with the cube of the size stays below `_MIN_FACTOR` within this ratio.
_MIN_SIZE_RATIO = 2 / 3
_MIN_LATER = 3
_MAX_LATER = 32
_MAX_OBSERVED_BATCHES = 1000
# TorchScript, for one, is still optimizing during an instance's second and third runs.
_SLOW_REPEATS_PER_INSTANCE = 2


class _TimedCall(NamedTuple):
    """A batch, which its first call stands for. `input_bytes` counts all its calls."""

    step: Step
    span_id: str
    input_bytes: int
    options: object


class SlowFirstRequest(ModelDetector):
    """Gives one verdict for each load of a model, and then costs nothing."""

    wants_batches = True

    @classmethod
    def applies_to(cls, model: WatchedModel) -> bool:
        # vLLM warms itself up, and its time depends on tokens rather than on sizes.
        return not model.config.model_warmup and model.engine != "vllm"

    def __init__(self, model: WatchedModel) -> None:
        super().__init__(model)
        self._cpu_waits_at_load_ns = {id: run_queue_wait_ns(id) for id in model.thread_ids}
        self._first_cpu_wait_ns = 0
        self._first: _TimedCall | None = None
        self._later: list[Step] = []
        self._batch_count = 0

    def observe(self, calls: Sequence[Call], left_out: InputFacts | None) -> None:
        sample, first = _sample_of(calls), self._first
        if first is None:
            self._first = sample
            waits = self._cpu_waits_at_load_ns.items()
            self._first_cpu_wait_ns = max(0, *(run_queue_wait_ns(id) - ns for id, ns in waits))
        elif _is_comparable(sample, first) and all(sample.step is not s for s in self._later):
            self._later.append(sample.step)
        self._batch_count += 1
        if len(self._later) == _MAX_LATER or self._batch_count == _MAX_OBSERVED_BATCHES:
            self.wants_batches = False

    def check(self, now_ns: int) -> Finding | None:
        first = self._first
        if first is None or not _is_measurable(first.step):
            return None
        first_ns = _own_time_ns(first.step) - self._first_cpu_wait_ns
        # A client that gave up on the first request is a symptom, but a failure says nothing.
        if first_ns < _MIN_EXCESS_NS or first.step.error not in ("", REQUEST_CANCELLED.name):
            self._stop()
            return None
        min_bytes = _MIN_SIZE_RATIO * _first_response_bytes(first.step)
        times_ns = [
            _own_time_ns(step)
            for step in self._later
            if _is_measurable(step) and not step.error and _first_response_bytes(step) >= min_bytes
        ]
        quick_ns = min(first_ns - _MIN_EXCESS_NS, first_ns / _MIN_FACTOR)
        settled_ns = list(dropwhile(lambda ns: ns > quick_ns, times_ns))
        if len(settled_ns) < _MIN_LATER:
            if not self.wants_batches and all(map(_is_measurable, self._later)):
                self._stop()
            return None
        self._stop()
        slow_repeats = len(times_ns) - len(settled_ns)
        # A model that is slow again after being quick has some other cause, such as its data.
        is_slow_again = max(settled_ns) > first_ns / 2 or median_low(settled_ns) > quick_ns
        if is_slow_again or slow_repeats > _SLOW_REPEATS_PER_INSTANCE * len(self.model.thread_ids):
            return None
        return self._finding(first, median_low(settled_ns), slow_repeats)

    def _stop(self) -> None:
        self.wants_batches, self._first, self._later = False, None, []

    def _finding(self, first: _TimedCall, later_ns: int, slow_repeats: int) -> Finding:
        first_ns = _own_time_ns(first.step)
        hint = "add `model_warmup` to its config.pbtxt, with a sample of the usual shapes"
        if slow_repeats:
            hint += f" and `count: {1 + min(slow_repeats, _SLOW_REPEATS_PER_INSTANCE)}`"
        if self.model.engine == "python":
            hint += "; or move what the first call loads or compiles to `initialize`"
        return SLOW_FIRST_REQUEST(
            f"the first request to model `{self.model.signature.model}` ran for "
            f"{duration(first_ns)}, but later ones of like size take {duration(later_ns)}, and "
            "the model has no warm-up",
            hint,
            setting="model_warmup",
            first_ms=first_ns // 10**6,
            later_ms=round(later_ns / 1e6, 2),
            input_shapes=[f"{name} {list(shape)}" for name, _, shape, _ in first.step.inputs],
            example_span_id=first.span_id,
        )


def _sample_of(calls: Sequence[Call]) -> _TimedCall:
    call = calls[0]
    size = sum(fact[3] for each in calls for fact in each.input_facts)
    # A number may say how much work to do, whereas a string is often an ID that never repeats.
    parameters = (call.options.parameters or {}).items()
    settings = {key: None if isinstance(value, str) else value for key, value in parameters}
    return _TimedCall(call.step, call.record.span_id, size, (call.options.flags, settings))


def _is_comparable(later: _TimedCall, first: _TimedCall) -> bool:
    """Say whether a batch asks for as much work as the first did, of an instance that is warm."""
    return (
        later.input_bytes >= _MIN_SIZE_RATIO * first.input_bytes
        and later.options == first.options
        and not has_event(later.step, FIRST_USE_EVENT)
    )


def _is_measurable(step: Step) -> bool:
    return bool(step.responses or step.end_ns)


def _own_time_ns(step: Step) -> int:
    """Return the time from a step's start on a worker to its first response, less its BLS calls."""
    if not step.begun_ns:  # It was cancelled before it began.
        return 0
    until_ns = step.responses[0].at_ns if step.responses else max(step.returned_ns, step.end_ns)
    waited_ns = cold_start_ns(step) + sum(fold.total_ns for fold in step.folds or ())
    for child in step.children or ():
        waited_ns += max(0, min(child.end_ns or until_ns, until_ns) - child.start_ns)
    return max(0, until_ns - step.begun_ns - waited_ns)


def _first_response_bytes(step: Step) -> int:
    return sum(fact[3] for response in step.responses[:1] for fact in response.outputs)

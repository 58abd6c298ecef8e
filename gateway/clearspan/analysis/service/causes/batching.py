"""Finds batches that do not form, and a batching delay that gathers nothing."""

from collections.abc import Iterator

import numpy as np

from .... import wording
from ....storage.history.samples import SPLIT_BY_SHAPE, StepSample
from ..changes import load_of
from ..epochs import of_serving_build
from ..traffic import Calls, mean, pick, utilization
from .base import MILLISECOND_NS, Cause, Inquiry, slowest_half, waited_on_path_ns
from .saturation import is_overloaded, queueing_calls

_MIN_CALLS = 30
_MIN_DELAY_NS = 5 * MILLISECOND_NS
_MIN_DELAY_SHARE = 0.5
# Busier instances than this may need the batches that the delay gathers.
_MOSTLY_IDLE = 0.5
_FILLED = ("full", "preferred_size")
_MIN_SPLIT_SHARE = 0.4


def find_batching_faults(inquiry: Inquiry) -> Iterator[Cause]:
    for model, calls in inquiry.unexplained():
        calls = of_serving_build(inquiry.traffic.in_window(calls))
        if len(calls) < _MIN_CALLS:
            continue
        runs = () if inquiry.is_explained_below(model) else queueing_calls(inquiry, calls)
        unbatched = filter(None, (_no_batches(inquiry, model, run) for run in runs))
        if cause := _needless_delay(model, calls) or next(unbatched, None):
            cause.has_onset = len(cause.during) < len(calls) / 2
            yield cause


def _needless_delay(model: str, calls: Calls) -> Cause | None:
    latest = pick(calls, slice(-max(_MIN_CALLS, len(calls) // 4), None))
    delay_ns = waited_on_path_ns(latest, latest.batching_ns)
    least_ns = max(_MIN_DELAY_NS, _MIN_DELAY_SHARE * mean(latest, latest.request_ns))
    if min(delay_ns, np.median(latest.batching_ns)) < least_ns:
        return None
    size = _mean_batch_size(latest)
    filled = np.mean([step.dispatch in _FILLED for step in latest.step])
    if filled > 0.5 or utilization(latest) > _MOSTLY_IDLE:
        return None
    message = (
        f"calls wait {wording.duration(np.median(latest.batching_ns))} for batches of `{model}` "
        f"that do not fill: the mean batch has {size:.1f} requests, "
        "and the instances are mostly idle"
    )
    hint = f"lower `max_queue_delay_microseconds` in the config of `{model}`, or remove it"
    cause = Cause("batching", model, message, hint, calls, slowest_half(latest, latest.batching_ns))
    cause.size_ns = delay_ns
    cause.evidence.append(f"a batch then runs in {wording.duration(np.median(latest.work_ns))}")
    cause.context = {"mean_batch_size": size, "delay_ns": round(delay_ns)}
    return cause


def _no_batches(inquiry: Inquiry, model: str, run: Calls) -> Cause | None:
    """Explain a queue at a model that could take its calls together, and takes them one by one."""
    step, size = run.step[-1], _mean_batch_size(run)
    load = load_of(inquiry.changes, model, step.version, step.digest)
    waits = f"calls to `{model}` wait {wording.duration(np.median(run.queue_ns))} in its queue"
    if step.dispatch == "unbatched":
        if load is None or load.max_batch_size <= 1 or not is_overloaded(run):
            return None
        message = f"{waits} and run one by one, although its `max_batch_size` is "
        message += str(load.max_batch_size)
        hint = (
            f"add `dynamic_batching {{}}` to the config of `{model}`, or raise its instance `count`"
        )
        context = {"max_batch_size": load.max_batch_size}
    else:
        name, shapes = _most_varied_input(list(run.step))
        # Only a batch's first member is sure to record the split, so this counts batches.
        split = np.array([step.dispatch == SPLIT_BY_SHAPE for step in run.step])
        if mean(run, split / run.batch_size) * size < _MIN_SPLIT_SHARE:
            return None
        message = (
            f"{waits}, but batches do not form, because input `{name}` comes in "
            f"{len(set(shapes))} shapes: the mean batch has {size:.1f} requests"
        )
        hint = (
            f"pad `{name}` with the model's parameter `CLEARSPAN_PAD` or, in a Python model, set "
            "`allow_ragged_batch`"
        )
        context = {"shapes": len(set(shapes))}
    cause = Cause("batching", model, message, hint, run, slowest_half(run, run.queue_ns))
    cause.size_ns = waited_on_path_ns(run, run.queue_ns)
    share = cause.size_ns / mean(run, run.request_ns)
    cause.evidence.append(f"the wait is {wording.percent(share)} of a request's time")
    cause.context = {"mean_batch_size": size, **context}
    return cause


def _mean_batch_size(calls: Calls) -> float:
    """Return the mean over batches, although the samples are of their members."""
    return 1 / mean(calls, 1 / calls.batch_size)


def _most_varied_input(steps: list[StepSample]) -> tuple[str, list[tuple[int, ...]]]:
    """Return the input with the most shapes, and its shape in each call, less the batch axis."""
    shapes: dict[str, list[tuple[int, ...]]] = {"": []}
    for step in steps:
        for name, _, shape, _ in step.inputs:
            shapes.setdefault(name, []).append(shape[1:])
    return max(shapes.items(), key=lambda item: len(set(item[1])))

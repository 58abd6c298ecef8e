"""Finds batches that do not form, and a batching delay that gathers nothing."""

from collections.abc import Iterator

import numpy as np

from .... import wording
from ....storage.history.samples import StepSample
from ..changes import load_of
from ..epochs import of_serving_build
from ..traffic import Calls, instance_count, mean, pick, span_ns
from .base import MILLISECOND_NS, Case, Cause, slowest_half, waited_on_path_ns
from .saturation import overloaded_calls

_MIN_CALLS = 30
_MIN_DELAY_NS = 2 * MILLISECOND_NS
_MIN_DELAY_SHARE = 0.35
# Up to this mean size, batches have hardly formed.
_SMALL_BATCH = 1.5
# If the calls would keep the instances less busy than this even one by one, they need no batches.
_ROOM_WITHOUT_BATCHES = 0.6
_MIN_OTHER_SHAPES = 0.3


def find_batching_faults(case: Case) -> Iterator[Cause]:
    for model, calls in case.unexplained():
        calls = of_serving_build(case.traffic.in_window(calls))
        if len(calls) < _MIN_CALLS:
            continue
        if cause := _needless_delay(model, calls) or _no_batches(case, model, calls):
            yield cause


def _needless_delay(model: str, calls: Calls) -> Cause | None:
    latest = pick(calls, slice(-max(_MIN_CALLS, len(calls) // 4), None))
    delay_ns = waited_on_path_ns(latest, latest.batching_ns)
    least_ns = max(_MIN_DELAY_NS, _MIN_DELAY_SHARE * mean(latest, latest.request_ns))
    if min(delay_ns, np.median(latest.batching_ns)) < least_ns:
        return None
    size = _mean_batch_size(latest)
    alone_ns = latest.weight @ (latest.work_ns * latest.calls) / instance_count(latest)
    if size > _SMALL_BATCH and alone_ns > _ROOM_WITHOUT_BATCHES * span_ns(latest):
        return None
    message = (
        f"calls wait {wording.duration(np.median(latest.batching_ns))} for batches of `{model}` "
        f"that do not fill: the mean batch has {size:.1f} requests, and the instances are idle"
    )
    hint = f"lower `max_queue_delay_microseconds` in the config of `{model}`, or remove it"
    cause = Cause("batching", model, message, hint, calls, slowest_half(latest, latest.batching_ns))
    cause.size_ns, cause.has_onset = delay_ns, False
    cause.evidence.append(f"a batch then runs in {wording.duration(np.median(latest.work_ns))}")
    cause.context = {"mean_batch_size": size, "delay_ns": round(delay_ns)}
    return cause


def _no_batches(case: Case, model: str, calls: Calls) -> Cause | None:
    """Explain a queue at a model that could take its calls together, and takes them one by one."""
    run = overloaded_calls(case, calls, queue_length=1.5)
    if not len(run) or case.is_explained_below(model):
        return None
    step, size = run.step[-1], _mean_batch_size(run)
    load = load_of(case.changes, model, step.version, step.digest)
    waits = f"calls to `{model}` wait {wording.duration(np.median(run.queue_ns))} in its queue"
    if step.dispatch == "unbatched":
        if load is None or load.max_batch_size <= 1:
            return None
        message = f"{waits} and run one by one, although its `max_batch_size` is "
        message += str(load.max_batch_size)
        hint = (
            f"add `dynamic_batching {{}}` to the config of `{model}`, or raise its instance `count`"
        )
        context = {"max_batch_size": load.max_batch_size}
    else:
        name, shapes = _most_varied_input(list(run.step))
        commonest = max(map(shapes.count, set(shapes)), default=len(run))
        # In the queue there were about this many calls, which could all have left together.
        queued = mean(run, run.queue_ns) / max(1, mean(run, run.busy_ns)) * instance_count(run)
        room = min(queued, load.max_batch_size) if load else queued
        if size > max(_SMALL_BATCH, room / 3) or room < 2 * size:
            return None
        if commonest > (1 - _MIN_OTHER_SHAPES) * len(run):
            return None
        message = (
            f"{waits}, but batches do not form, because input `{name}` comes in "
            f"{len(set(shapes))} shapes: the mean batch has {size:.1f} requests"
        )
        hint = f"pad `{name}` to a few fixed shapes, or set `allow_ragged_batch` on it"
        context = {"shapes": len(set(shapes))}
    cause = Cause("batching", model, message, hint, run, slowest_half(run, run.queue_ns))
    cause.size_ns, cause.has_onset = waited_on_path_ns(run, run.queue_ns), len(run) < len(calls) / 2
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

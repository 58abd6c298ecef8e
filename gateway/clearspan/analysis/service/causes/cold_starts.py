"""Finds a model that is unloaded between its requests, so that they keep waiting for its load."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from .... import wording
from ....storage.history.samples import Sample
from ....tracing.cold_starts import ADVICE, COLD_START
from ..traffic import mean, pick, since
from .base import Cause, Inquiry, have_stopped

_MIN_LOADS = 3
_MIN_WAIT_SHARE = 0.35


def find_cold_starts(inquiry: Inquiry) -> Iterator[Cause]:
    traffic = inquiry.traffic
    requests = traffic.in_window(traffic.requests)
    waited = pick(requests, _waits_ns(requests.sample) > 0)
    if not len(waited):
        return
    model, reason = Counter(sample.cold_start for sample in waited.sample).most_common(1)[0][0]
    end_ns = requests.wall_ns[-1] + requests.request_ns[-1]
    # A load has a change for each version, and those share its trace.
    loads = {load.span_id: load for load in inquiry.changes_to(model, "load", end_ns)}.values()
    times_ns = [load.wall_ns for load in loads]
    # Each server must load a model once, so only its later loads count.
    reloads = len(loads) - len({load.server for load in loads})
    if reason == "not_loaded" or reloads < _MIN_LOADS - 1:
        return
    during = since(requests, waited.wall_ns[0])
    size_ns = mean(during, _waits_ns(during.sample))
    is_costly = size_ns >= _MIN_WAIT_SHARE * mean(during, during.request_ns)
    if not is_costly or have_stopped(times_ns, end_ns):
        return
    why = "it is unloaded when idle" if reason == "idle" else "it is evicted to make room"
    message = f"requests wait for cold starts of `{model}`: {why}, and loaded {len(loads):,} times"
    hint = ADVICE[reason].format(model=model)
    cause = Cause("cold_starts", model, message, hint, during, waited, size_ns)
    share = wording.percent(waited.weight.sum() / during.weight.sum())
    wait = wording.duration(np.median(_waits_ns(waited.sample)))
    cause.evidence.append(f"{share} of the requests wait, for about {wait}")
    cause.context = {"loads": len(loads), "reason": reason}
    yield cause


def _waits_ns(samples: list[Sample]) -> np.ndarray:
    """Return each request's wait for its own model, and its steps' waits for those they call."""
    return np.array(
        [
            sample.cold_start_ns + sum(s.held_ns for s in sample.steps if s.held_for == COLD_START)
            for sample in samples
        ]
    )

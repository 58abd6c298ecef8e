"""What a finder is given, what it yields, and the measures that finders share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from msgspec import to_builtins

from ....tracing.changes import Change, ChangeKind
from ....tracing.schema import Document
from ..shifts import MIN_GROUP, Shift
from ..traffic import Calls, Traffic, mean, pause_threshold_ns, pick, span_ns, that_ran

CauseKind = Literal[
    "deploy",
    "input",
    "client",
    "instance",
    "server",
    "saturation",
    "batching",
    "errors",
    "decay",
    "slowdown",
    "fanout",
    "restarts",
    "prefix_cache",
    "cold_starts",
]

MILLISECOND_NS = 10**6
MAX_EXAMPLES = 3  # A cause names at most this many requests as its examples.
# A cause must add this much to the mean request, or it is not worth anyone's attention.
_MIN_SHARE = 0.1
# A burst is over within this time, and overload is not. With `_MANY_CALLS` calls or more, half of
# this time is enough to tell them apart.
_SUSTAINED_NS = 1500 * MILLISECOND_NS
_MANY_CALLS = 200
# In the ranking, one request in ten failing weighs as much as all the time that requests take.
_ERROR_WEIGHT = 10
_DRAINED_SHARE = 0.4
# Recurring events have stopped if the gap after the last is this many times their usual gap.
_STOPPED_GAP_FACTOR = 3


@dataclass
class Cause:
    """One reason why a service is slow, or fails."""

    kind: CauseKind
    model: str
    message: str
    hint: str
    # `during` has the calls since the cause began, and `examples` those that show it best.
    during: Calls
    examples: Calls
    size_ns: float = 0.0  # It adds this much to the mean request.
    error_share: float = 0.0
    has_onset: bool = True  # This is false if the samples show no clear start.
    evidence: list[str] = field(default_factory=list)
    context: dict[str, Any] = field(default_factory=dict)
    also_explains: list[str] = field(default_factory=list)  # These are other models that it slows.

    @property
    def share(self) -> float:
        """Its part in the time of the requests since it began."""
        return min(1.0, self.size_ns / max(1, mean(self.during, self.during.request_ns)))

    @property
    def rank(self) -> float:
        return self.share + _ERROR_WEIGHT * self.error_share

    def document(self) -> Document:
        document = {
            "kind": self.kind,
            "model": self.model,
            "message": self.message,
            "hint": self.hint,
            "size_ns": round(self.size_ns),
            "share": self.error_share or self.share,
            "since_ns": int(self.during.wall_ns[0]) if self.has_onset else None,
            "evidence": self.evidence,
            "context": self.context,
            "example_ids": newest_span_ids(self.examples),
        }
        return dict(to_builtins(document, enc_hook=lambda number: number.item()))


@dataclass
class Inquiry:
    """A service's traffic and changes, and the causes that have been found so far."""

    traffic: Traffic
    changes: Sequence[Change]
    private: bool  # The reader may see configs and lines of source.
    causes: list[Cause] = field(default_factory=list)

    def unexplained(self) -> Iterator[tuple[str, Calls]]:
        """Yield each model that has calls in the window and no cause yet, callees first."""
        for model, every_call in reversed(self.traffic.succeeded.items()):
            calls = that_ran(every_call)
            if model not in self._explained() and len(self.traffic.in_window(calls)) >= MIN_GROUP:
                yield model, calls

    def changes_to(self, model: str, kind: ChangeKind, end_ns: float) -> list[Change]:
        """List a model's changes of one kind, from the start of the window until `end_ns`."""
        return [
            change
            for change in self.changes
            if (change.kind, change.model) == (kind, model)
            and self.traffic.since_ns <= change.wall_ns <= end_ns
        ]

    def is_explained_below(self, model: str) -> bool:
        return not self._explained().isdisjoint(self.traffic.called_by(model))

    def _explained(self) -> set[str]:
        return {model for cause in self.causes for model in (cause.model, *cause.also_explains)}


def added_ns(before: Calls, after: Calls, excess_ns: float) -> float:
    """Estimate what a model adds to a request by taking `excess_ns` longer for each call.

    That is less if it runs beside a longer step, and more if a queue has formed behind it.
    """
    on_path = mean(after, after.path_ns) / max(1, mean(after, after.own_ns))
    direct_ns = excess_ns * mean(after, after.calls) * (on_path if after.own_ns.any() else 1)
    return max(direct_ns, mean(after, after.path_ns) - mean(before, before.path_ns))


def is_material(size_ns: float, before: Calls, least_share: float = _MIN_SHARE) -> bool:
    """Say whether a time is a large enough part of what requests used to take."""
    return size_ns >= least_share * mean(before, before.request_ns)


def waited_on_path_ns(calls: Calls, waits_ns: Any) -> float:
    """Return the mean of a wait, as far as the requests had nothing else to wait for."""
    return mean(calls, waits_ns * np.minimum(1, calls.path_ns / np.maximum(1, calls.own_ns)))


def latest_run(calls: Calls, holds: Any) -> Calls:
    """Return the latest calls among which a condition mostly holds, with no long pause in them."""
    pauses = np.flatnonzero(np.diff(calls.wall_ns) > pause_threshold_ns(calls))
    first = pauses[-1] + 1 if len(pauses) else 0
    # Each call for which it fails cancels two for which it holds.
    scores = np.cumsum(np.where(holds[first:], 1, -2)[::-1])
    length = scores.argmax() + 1 if scores.max() > 0 else 0
    return pick(calls, slice(len(calls) - length, None))


def is_sustained(calls: Calls) -> bool:
    """Say whether these calls have gone on for longer than a burst would."""
    return span_ns(calls) >= _SUSTAINED_NS / (2 if calls.weight.sum() >= _MANY_CALLS else 1)


def have_stopped(times_ns: Sequence[int], end_ns: float) -> bool:
    """Say whether an event that recurred at these times, two or more, has ceased by `end_ns`."""
    return bool(end_ns - times_ns[-1] > _STOPPED_GAP_FACTOR * np.median(np.diff(times_ns)))


def is_draining(run: Calls) -> bool:
    """Say whether a queue is a backlog that the model is working off, as after a cold start."""
    latest_ns = np.median(run.queue_ns[len(run) * 3 // 4 :])
    return bool(latest_ns < _DRAINED_SHARE * np.quantile(run.queue_ns, 0.75))


def slowest_half(calls: Calls, values: Any) -> Calls:
    return pick(calls, values >= np.median(values))


def newest_span_ids(calls: Calls) -> list[str]:
    """Choose a few examples. The newest are the likeliest to be in the trace store still."""
    return [sample.span_id for sample in calls.sample[::-1][:MAX_EXAMPLES]]


def shift_context(shift: Shift) -> Document:
    """Describe a rise in time, for a cause's context."""
    return {
        "before_ns": round(shift.before),
        "after_ns": round(shift.after),
        "percentile": round(100 * shift.percentile),
    }

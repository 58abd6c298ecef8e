"""Finds a stateful model whose sequences wait because all its slots are taken."""

from collections.abc import Iterator

import numpy as np

from .... import wording
from ..traffic import mean, pick
from .base import MILLISECOND_NS, Cause, Inquiry, is_sustained, waited_on_path_ns

_MIN_WAITS = 8
_MIN_WAIT_NS = 2 * MILLISECOND_NS
_MIN_WAIT_SHARE = 0.35


def find_full_sequence_slots(inquiry: Inquiry) -> Iterator[Cause]:
    for model, calls in inquiry.unexplained():
        calls = inquiry.traffic.in_window(calls)
        waits_ns = np.array([s.held_ns * (s.held_for == "sequence_slot") for s in calls.step])
        rows = np.flatnonzero(waits_ns > _MIN_WAIT_NS)
        # Only a sequence's first call waits for a slot, so the latest calls need not have.
        if len(rows) < _MIN_WAITS or rows[-1] < len(calls) * 3 // 4:
            continue
        during, waited = pick(calls, slice(rows[0], None)), pick(calls, rows)
        size_ns = waited_on_path_ns(during, waits_ns[rows[0] :])
        is_costly = size_ns >= _MIN_WAIT_SHARE * mean(during, during.request_ns)
        if is_costly and is_sustained(waited):
            wait = wording.duration(np.median(waits_ns[rows]))
            message = f"`{model}` has too few sequence slots: new sequences wait {wait} for one"
            hint = f"end sequences promptly, or raise `max_batch_size` or `count` in `{model}`"
            cause = Cause("saturation", model, message, hint, during, waited, size_ns)
            cause.evidence.append(f"{wording.percent(len(waited) / len(during))} of the calls wait")
            cause.context = {"limit": "sequence_slots"}
            yield cause

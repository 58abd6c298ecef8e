"""Keeps the tensors of requests for `replay`, `verify` and `tune`, when --capture asks for that.

Every client's request gets a `PendingCapture` while it runs. When it ends, the capture is queued
for the disk if the request did not end well, or if it is sampled. Any other is held for a few
seconds, because a finding may come late, or a batch mate or a later request of its sequence may
fail, and replaying that one needs this one. The queue is written on a thread.
"""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import random
from time import monotonic

from clearspan_engines.protocol.frames import Response

from ..calls import Call
from ..tracing.records import CLIENT_KINDS, Record
from .blocks import StoreError
from .capture_sequences import SequenceTracker
from .captures import CaptureStore, CaptureSummary, SequencePlace
from .pending_capture import CapturePolicy, PendingCapture

_FLUSH_SECS = 0.25
_HOLD_SECS = 5
_MAX_HELD_BYTES = 64 << 20
_BAD_OUTCOMES = ("error", "flagged")


class CaptureRecorder:
    """Follows calls, and decides which requests to write to the `CaptureStore`."""

    def __init__(
        self, policy: CapturePolicy, store: CaptureStore, on_error: Callable[[StoreError], None]
    ) -> None:
        self.is_on = policy.mode != "none"
        self._policy = policy
        self._healthy_share = policy.healthy_share
        self._store = store
        self._on_error = on_error
        self._loop = asyncio.get_running_loop()
        # With one thread, a read sees every write that was queued before it.
        self._thread = ThreadPoolExecutor(1, "clearspan-captures")
        self._sequences = SequenceTracker()
        self._running: dict[str, PendingCapture] = {}
        self._held: OrderedDict[str, PendingCapture] = OrderedDict()
        self._held_bytes = 0
        self._due: dict[str, PendingCapture] = {}
        self._unwritten_bytes = 0
        self._timer: asyncio.TimerHandle | None = None

    def submitted(self, call: Call) -> None:
        """Note the inputs of a call that is starting."""
        record = call.record
        pending = self._running.get(record.span_id)
        is_sampled = pending.is_sampled if pending else random() < self._healthy_share
        place: SequencePlace | None = None
        if call.options.sequence_id:
            model = call.model
            place, is_sampled = self._sequences.place(
                model.name, model.version, call.options, record.span_id, is_sampled=is_sampled
            )
        if call.parent is not None:
            if pending is not None:
                pending.add_call(call, place)
            for span_id, callers in _other_beneficiaries(call):
                if (other := self._running.get(span_id)) and other is not pending:
                    other.add_shared_call(call, callers)
        elif record.kind in CLIENT_KINDS:
            pending = self._running[record.span_id] = PendingCapture(call, place, self._policy)
        if pending is not None:
            # A request follows its sequence's choice. One in several is kept if any is sampled.
            pending.is_sampled = is_sampled or (pending.is_in_sequence and pending.is_sampled)
            pending.is_in_sequence |= place is not None

    def responded(self, call: Call, response: Response) -> None:
        """Note a response. The call must still have its inputs, and its findings be reported."""
        if pending := self._running.get(call.record.span_id):
            pending.add_response(call, response)

    def ended(self, record: Record) -> None:
        """Write or hold a request's capture. This is called again if its record changes later."""
        pending = self._running.pop(record.span_id, None) or self._take_held(record.span_id)
        if pending is None:
            return
        pending.measure()
        failed = record.outcome != "ok"
        if not (failed or pending.explains_failure or pending.is_sampled):
            self._hold(pending)
            return
        self._queue_write(pending)
        if failed:
            self._keep_with_failure([*pending.batch_mates(), *pending.predecessors()])

    async def read(self, span_id: str) -> bytes | None:
        """Return a request's encoded capture, if there is one. Raises StoreError."""
        self._flush()
        return await self._loop.run_in_executor(self._thread, self._store.read, span_id)

    async def summaries(self, model: str, limit: int, id: str = "") -> list[CaptureSummary]:
        """List captured requests, as `CaptureStore.summaries` does. Raises StoreError."""
        self._flush()
        listing = partial(self._store.summaries, model, limit, id)
        return await self._loop.run_in_executor(self._thread, listing)

    async def close(self) -> None:
        self._held.clear()
        self._flush()
        self._running.clear()
        await asyncio.to_thread(self._thread.shutdown)

    def _keep_with_failure(self, span_ids: list[str]) -> None:
        """Keep these requests, and the earlier ones of their sequences, if they are still here."""
        while span_ids:
            span_id = span_ids.pop()
            held = self._take_held(span_id)
            other = held or self._running.get(span_id) or self._due.get(span_id)
            if other is not None and not other.explains_failure:
                other.explains_failure = True
                span_ids += other.predecessors()
            if held is not None:
                self._queue_write(held)

    def _hold(self, pending: PendingCapture) -> None:
        pending.ended_at = monotonic()
        self._held[pending.record.span_id] = pending
        self._held_bytes += pending.size
        while self._held_bytes > _MAX_HELD_BYTES:
            self._take_held(next(iter(self._held)))
        self._flush_soon()

    def _take_held(self, span_id: str) -> PendingCapture | None:
        if pending := self._held.pop(span_id, None):
            self._held_bytes -= pending.size
        return pending

    def _queue_write(self, pending: PendingCapture) -> None:
        # The captures that wait for the disk have the same size limit as those on it.
        if self._unwritten_bytes + pending.size <= self._store.max_bytes:
            self._unwritten_bytes += pending.size
            pending.record.captured = True
            self._due[pending.record.span_id] = pending
            self._flush_soon()

    def _flush_soon(self) -> None:
        self._timer = self._timer or self._loop.call_later(_FLUSH_SECS, self._flush)

    def _flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        too_old = monotonic() - _HOLD_SECS
        while self._held and (oldest := next(iter(self._held.values()))).ended_at < too_old:
            self._take_held(oldest.record.span_id)
        if self._held:
            self._flush_soon()
        due, self._due = list(self._due.values()), {}
        if due:
            captures = [
                (p.capture(), p.explains_failure or p.record.outcome in _BAD_OUTCOMES) for p in due
            ]
            size = sum(pending.size for pending in due)
            writing = self._loop.run_in_executor(self._thread, self._store.write, captures)
            writing.add_done_callback(partial(self._written, size))

    def _written(self, size: int, result: asyncio.Future[None]) -> None:
        self._unwritten_bytes -= size
        try:
            result.result()
        except StoreError as error:
            self._on_error(error)


def _other_beneficiaries(call: Call) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield the other requests that a call serves, because a batch made it or a call above it.

    Each is a root span ID, with the models that lead from that request to the call.
    """
    between: tuple[str, ...] = ()
    while call.parent is not None:
        for member in call.shared_by:
            if member is not call.parent:
                yield member.record.span_id, (*member.path(), *between)
                for span_id, callers in _other_beneficiaries(member):
                    yield span_id, (*callers, member.model.name, *between)
        call = call.parent
        between = (call.model.name, *between)

"""Keeps the inputs of requests for `clearspan replay`, when --capture asks for that.

Every client's request gets a `_PendingCapture` while it runs. That has the request itself, and one
call to each model below it: the first, or else the first that was flagged.

When the request ends, its capture is queued for the disk if it did not end well, or if all are
kept. A healthy one is held for a few seconds, because a finding may come late, or a batch mate may
fail, and replaying a batch needs all its members. The queue is written on a thread.
"""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import monotonic

from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.tensors import total_bytes

from ..calls import Call
from ..tracing.records import Record, Step
from ..tracing.spans import batch_mates
from .blocks import StoreError
from .captures import Answers, Capture, CapturedCall, CaptureStore

_FLUSH_SECS = 0.25
_HOLD_SECS = 5
_MAX_HELD_BYTES = 64 << 20
_OVERHEAD_BYTES = 1024
_CLIENT_KINDS = ("http", "grpc", "grpc_stream")
_BAD_OUTCOMES = ("error", "flagged")


class _PendingCapture:
    """A capture that is not yet written, and the steps that tell what became of its calls.

    Calls and steps are keyed by their model's name. The request's own has the empty name.
    """

    def __init__(self, record: Record, call: Call) -> None:
        self.record = record
        self.capture = Capture(record.span_id, _captured(call), _is_streamed(record))
        self.steps = {"": call.step}
        self.mate_failed = False
        self.ended_at = 0.0
        self.size = 0

    def call_named(self, name: str) -> CapturedCall:
        return self.capture.steps[name] if name else self.capture.request

    def update_from_steps(self) -> None:
        """Copy each call's blame and batch from its step, and work out the size."""
        for name, step in self.steps.items():
            captured = self.call_named(name)
            captured.blamed = _is_blamed(step)
            if step.batch is not None:
                captured.batch = step.batch.id
                captured.mates = batch_mates(step.batch, self.record.span_id)
        tensors = (tensor for call in self.capture.calls() for tensor in call.inputs)
        self.size = _OVERHEAD_BYTES + total_bytes(tensors)


class CaptureRecorder:
    """Follows calls, and decides which requests to write to the `CaptureStore`."""

    def __init__(self, mode: str, store: CaptureStore, on_error: Callable[[str], None]) -> None:
        self.is_on = mode != "none"
        self._keeps_all = mode == "all"
        self._store = store
        self._on_error = on_error
        self._loop = asyncio.get_running_loop()
        # With one thread, a read sees every write that was queued before it.
        self._thread = ThreadPoolExecutor(1, "clearspan-captures")
        self._running: dict[str, _PendingCapture] = {}
        self._held: OrderedDict[str, _PendingCapture] = OrderedDict()
        self._held_bytes = 0
        self._due: dict[str, _PendingCapture] = {}
        self._unwritten_bytes = 0
        self._timer: asyncio.TimerHandle | None = None

    def submitted(self, call: Call) -> None:
        """Note the inputs of a call that is starting."""
        record, name = call.record, call.model.name
        if call.parent is None:
            if record.kind in _CLIENT_KINDS:
                self._running[record.span_id] = _PendingCapture(record, call)
        elif (pending := self._running.get(record.span_id)) and name not in pending.steps:
            pending.capture.steps[name], pending.steps[name] = _captured(call), call.step

    def responded(self, call: Call, response: Response) -> None:
        """Note a response. The call must still have its inputs, and its findings be reported."""
        pending = self._running.get(call.record.span_id)
        if pending is None:
            return
        name = call.model.name if call.parent else ""
        kept = pending.steps.get(name)
        if kept is not call.step:
            if kept is None or _is_blamed(kept) or not call.step.flagged:
                return
            pending.capture.steps[name], pending.steps[name] = _captured(call), call.step
        if response.outputs:
            pending.call_named(name).answers.add(response.outputs)

    def ended(self, record: Record) -> None:
        """Write or hold a request's capture. This is called again if its record changes later."""
        pending = self._running.pop(record.span_id, None) or self._take_held(record.span_id)
        if pending is None:
            return
        pending.update_from_steps()
        failed = record.outcome != "ok"
        if not (failed or pending.mate_failed or self._keeps_all):
            self._hold(pending)
            return
        self._queue_write(pending)
        for call in pending.capture.calls() if failed else ():
            for span_id in call.mates:
                if other := self._running.get(span_id):
                    other.mate_failed = True
                elif other := self._take_held(span_id):
                    other.mate_failed = True
                    self._queue_write(other)

    async def read(self, span_id: str) -> bytes | None:
        """Return a request's encoded capture, if there is one. Raises StoreError."""
        self._flush()
        return await self._loop.run_in_executor(self._thread, self._store.read, span_id)

    async def close(self) -> None:
        self._held.clear()
        self._flush()
        self._running.clear()
        await asyncio.to_thread(self._thread.shutdown)

    def _hold(self, pending: _PendingCapture) -> None:
        pending.ended_at = monotonic()
        self._held[pending.record.span_id] = pending
        self._held_bytes += pending.size
        while self._held_bytes > _MAX_HELD_BYTES:
            self._take_held(next(iter(self._held)))
        self._flush_soon()

    def _take_held(self, span_id: str) -> _PendingCapture | None:
        if pending := self._held.pop(span_id, None):
            self._held_bytes -= pending.size
        return pending

    def _queue_write(self, pending: _PendingCapture) -> None:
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
                (p.capture, p.mate_failed or p.record.outcome in _BAD_OUTCOMES) for p in due
            ]
            size = sum(pending.size for pending in due)
            writing = self._loop.run_in_executor(self._thread, self._store.write, captures)
            writing.add_done_callback(partial(self._written, size))

    def _written(self, size: int, result: asyncio.Future[None]) -> None:
        self._unwritten_bytes -= size
        try:
            result.result()
        except StoreError as error:
            self._on_error(str(error))


def _captured(call: Call) -> CapturedCall:
    model = call.model
    return CapturedCall(
        model.name,
        model.version,
        model.directory,
        model.signature.decoupled,
        call.inputs,
        call.outputs,
        call.options,
        Answers(),
        call.step.start_ns,
    )


def _is_streamed(record: Record) -> bool:
    return not record.route.endswith(("/infer", "/generate", "/ModelInfer"))


def _is_blamed(step: Step) -> bool:
    return step.flagged or bool(step.error)

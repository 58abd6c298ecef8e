"""Keeps the inputs of requests for `clearspan replay`, when --capture asks for that."""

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
# A healthy request is held a little longer: a batch mate may yet fail, or a finding come late.
_HOLD_SECS = 5
_MAX_HELD_BYTES = 64 << 20
_OVERHEAD_BYTES = 1024
_CLIENTS = ("http", "grpc", "grpc_stream")
_WORTH_MOST = ("error", "flagged")


class _Draft:
    """A capture, and the steps that will tell what became of its calls."""

    def __init__(self, record: Record, call: Call) -> None:
        self.record = record
        self.capture = Capture(record.span_id, _captured(call), _is_streamed(record))
        self.steps = {"": call.step}  # by model; the request's own has no name
        self.wanted = False  # a batch mate has failed
        self.ended_at = 0.0
        self.size = 0

    def call_named(self, name: str) -> CapturedCall:
        return self.capture.steps[name] if name else self.capture.request

    def settle(self) -> None:
        for name, step in self.steps.items():
            captured = self.call_named(name)
            captured.blamed = _is_blamed(step)
            if step.batch is not None:
                captured.batch = step.batch.id
                captured.mates = batch_mates(step.batch, self.record.span_id)
        tensors = (tensor for call in self.capture.calls() for tensor in call.inputs)
        self.size = _OVERHEAD_BYTES + total_bytes(tensors)


class CaptureRecorder:
    def __init__(self, mode: str, store: CaptureStore, on_error: Callable[[str], None]) -> None:
        self.is_on = mode != "none"
        self._keeps_all = mode == "all"
        self._store = store
        self._on_error = on_error
        self._loop = asyncio.get_running_loop()
        # One thread, so a read sees every write that was queued before it.
        self._thread = ThreadPoolExecutor(1, "clearspan-captures")
        self._running: dict[str, _Draft] = {}
        self._held: OrderedDict[str, _Draft] = OrderedDict()
        self._held_bytes = 0
        self._due: dict[str, _Draft] = {}
        self._unwritten_bytes = 0
        self._timer: asyncio.TimerHandle | None = None

    def submitted(self, call: Call) -> None:
        record = call.record
        if call.parent is None:
            if record.kind in _CLIENTS:
                self._running[record.span_id] = _Draft(record, call)
        elif (draft := self._running.get(record.span_id)) and call.model.name not in draft.steps:
            draft.capture.steps[call.model.name] = _captured(call)
            draft.steps[call.model.name] = call.step

    def responded(self, call: Call, response: Response) -> None:
        """Call this while the call still has its inputs, and after its findings are noted."""
        draft = self._running.get(call.record.span_id)
        if draft is None:
            return
        name = call.model.name if call.parent else ""
        kept = draft.steps.get(name)
        if kept is not call.step:
            if kept is None or _is_blamed(kept) or not call.step.flagged:
                return
            draft.capture.steps[name], draft.steps[name] = _captured(call), call.step
        if response.outputs:
            draft.call_named(name).answers.add(response.outputs)

    def ended(self, record: Record) -> None:
        """The record is finished, or has changed since."""
        draft = self._running.pop(record.span_id, None) or self._release(record.span_id)
        if draft is None:
            return
        draft.settle()
        failed = record.outcome != "ok"
        if not (failed or draft.wanted or self._keeps_all):
            self._hold(draft)
            return
        self._queue(draft)
        for call in draft.capture.calls() if failed else ():
            for span_id in call.mates:
                if mate := self._running.get(span_id):
                    mate.wanted = True
                elif mate := self._release(span_id):
                    mate.wanted = True
                    self._queue(mate)

    async def read(self, span_id: str) -> bytes | None:
        """Raises StoreError."""
        self._flush()
        return await self._loop.run_in_executor(self._thread, self._store.read, span_id)

    async def close(self) -> None:
        self._held.clear()
        self._flush()
        self._running.clear()
        await asyncio.to_thread(self._thread.shutdown)

    def _hold(self, draft: _Draft) -> None:
        draft.ended_at = monotonic()
        self._held[draft.record.span_id] = draft
        self._held_bytes += draft.size
        while self._held_bytes > _MAX_HELD_BYTES:
            self._release(next(iter(self._held)))
        self._flush_soon()

    def _release(self, span_id: str) -> _Draft | None:
        if draft := self._held.pop(span_id, None):
            self._held_bytes -= draft.size
        return draft

    def _queue(self, draft: _Draft) -> None:
        # What waits for the disk is bounded like what is on it.
        if self._unwritten_bytes + draft.size <= self._store.max_bytes:
            self._unwritten_bytes += draft.size
            draft.record.captured = True
            self._due[draft.record.span_id] = draft
            self._flush_soon()

    def _flush_soon(self) -> None:
        self._timer = self._timer or self._loop.call_later(_FLUSH_SECS, self._flush)

    def _flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        too_old = monotonic() - _HOLD_SECS
        while self._held and (oldest := next(iter(self._held.values()))).ended_at < too_old:
            self._release(oldest.record.span_id)
        if self._held:
            self._flush_soon()
        drafts, self._due = list(self._due.values()), {}
        if drafts:
            captures = [(d.capture, d.wanted or d.record.outcome in _WORTH_MOST) for d in drafts]
            size = sum(draft.size for draft in drafts)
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

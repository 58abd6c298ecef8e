"""Runs batches: on the main thread, or on the worker's event loop if `execute` is async."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable
from operator import attrgetter
from time import monotonic_ns

from ..findings.catalogue.lifecycles import EXECUTE_RAISED
from ..findings.finding import Fault
from ..protocol.frames import Execute, Executed, Request, Response
from .calls import Batch, Call
from .context import Desk
from .engine import Engine
from .ledger import Future, current_batch
from .places import summarize

_ID = attrgetter("id")


class Executor:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._cancelled_early: set[int] = set()
        self._paused_early: set[int] = set()
        self._begun = desk.link.memory.begun
        self._last_call = 0
        self._admitting = threading.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def run(self, engine: Engine, frame: Execute) -> None:
        desk, begun_ns = self._desk, monotonic_ns()
        batch = Batch(frame.batch, begun_ns, begun_ns, begun_ns)
        self._begun[1] = begun_ns
        self._begun[0] = frame.batch
        with self._admitting:
            for request in frame.requests:
                self._admit(batch, request)
        frame.requests.clear()
        if calls := batch.calls:
            batch.ids = tuple(map(_ID, calls))
            desk.executing = batch
            current_batch.set(batch)
            try:
                if (awaitable := engine.execute(calls.copy())) is not None:
                    self._run_async(batch, awaitable)
            except BaseException as error:  # SystemExit too: one request must not end the worker
                self._fail(batch, error)
            current_batch.set(None)
            desk.executing = None
        batch.executing = False
        batch.announced = True
        ended_ns = batch.progress_ns = desk.progress_ns = monotonic_ns()
        returned, batch.returned = batch.returned, []
        desk.link.send(
            Executed(
                frame.batch,
                begun_ns,
                batch.called_ns,
                batch.returned_ns or ended_ns,
                ended_ns,
                returned,
                [call.id for call in calls if call.rescheduled] if calls else [],
                batch.future_count > 0,
            )
        )

    def cancel(self, id: int) -> None:
        """A request may be cancelled while it is still in the socket, behind another batch."""
        with self._admitting:
            if call := self._desk.calls.get(id):
                call.cancelled = True
            elif id > self._last_call:
                self._cancelled_early.add(id)
        if call and call.rescheduled:  # it will not be queued again
            call.send(None, None, None, True, None)
        self._desk.pacing.wake()

    def pause(self, id: int, paused: bool) -> None:
        with self._admitting:
            if call := self._desk.calls.get(id):
                call.paused, call.buffered_bytes = paused, 0
            elif paused and id > self._last_call:
                self._paused_early.add(id)
            else:
                self._paused_early.discard(id)
        self._desk.pacing.wake()

    def _admit(self, batch: Batch, request: Request) -> None:
        desk, id = self._desk, request.call
        if id > self._last_call or id < 0:  # it is new, or a filler
            if id > 0:
                self._last_call = id
            if id in self._cancelled_early:
                self._cancelled_early.remove(id)
                self._paused_early.discard(id)
                batch.returned.append(Response(id, None))
                return
            call = Call(desk, id, batch, request.inputs, request.outputs, request.options)
            desk.calls[id] = call
            if id in self._paused_early:
                self._paused_early.remove(id)
                call.paused = True
        elif rescheduled := desk.calls.get(id):
            call = rescheduled
            call.rejoin(batch, request)
        else:
            return
        if desk.signature.max_batch_size and request.inputs:
            call.rows = request.inputs[0].shape[0]
        batch.calls.append(call)

    def _run_async(self, batch: Batch, awaitable: Awaitable[None]) -> None:
        future = self._desk.ledger.open("execute", "async execute", None)
        # A decoupled model takes further requests while this one awaits, as in Triton.
        over = None if self._desk.signature.decoupled else threading.Event()
        loop = self._desk.loop.get()
        self._desk.loop.runs_execute = True

        def start() -> None:
            # Made directly, since the ledger has it already and the hook would add it again.
            task = asyncio.Task(self._await(batch, future, awaitable, over), loop=loop)
            future.task = weakref.ref(task)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        loop.call_soon_threadsafe(start)
        if over:
            over.wait()

    async def _await(
        self, batch: Batch, future: Future, awaitable: Awaitable[None], over: threading.Event | None
    ) -> None:
        ledger = self._desk.ledger
        ledger.start(future)
        try:
            await awaitable
        except BaseException as error:
            self._fail(batch, error)
            ledger.close(future, "failed", summarize(error))
        finally:
            ledger.close(future, "done")
            if over:
                over.set()

    def _fail(self, batch: Batch, error: BaseException) -> None:
        desk = self._desk
        if isinstance(error, Fault):
            finding = error.finding
        else:
            try:
                finding = desk.explain(
                    EXECUTE_RAISED,
                    error,
                    f"model `{desk.model}` raised",
                    "fix that line, or catch the exception and answer with a TritonError",
                    batch_size=len(batch.ids) if len(batch.ids) > 1 else None,
                )
            except Exception as bug:  # The requests need an answer all the same.
                finding = desk.explain_bug(bug)
        open_calls = batch.calls.copy()
        for call in open_calls:
            call.fail(finding)
        if not open_calls and not getattr(error, "reported", False):
            desk.report(finding, batch.ids)

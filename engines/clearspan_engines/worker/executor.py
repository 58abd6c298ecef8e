"""Runs batches: on the main thread, or on the worker's event loop if `execute` is async.

Cancel and Pause frames come on the side socket, so they can overtake a request that still waits in
the work socket. Call ids only rise, which tells such a request from one that has ended. The
executor remembers the frame until the request arrives.
"""

import asyncio
import threading
import weakref
from collections.abc import Awaitable, Callable
from operator import attrgetter
from time import monotonic_ns

from ..findings.catalogue.lifecycles import EXECUTE_RAISED
from ..findings.finding import Fault
from ..protocol.frames import Execute, Executed, Request, Response
from .backpressure import Backpressure
from .ledger import Ledger
from .link import Link
from .loop import LoopThread
from .places import summarize
from .reporter import Reporter
from .responder import Responder, SendRefused
from .sampling.sampler import Sampler
from .state import TrackedFuture, WorkerBatch, WorkerCall, WorkerState, current_batch

_ID = attrgetter("id")


class Executor:
    """Turns an Execute frame into a call of the engine, and answers it with an Executed frame."""

    def __init__(
        self,
        link: Link,
        state: WorkerState,
        reporter: Reporter,
        ledger: Ledger,
        responder: Responder,
        backpressure: Backpressure,
        loop: LoopThread,
        sampler: Sampler,
    ) -> None:
        self._link, self._state, self._reporter, self._ledger = link, state, reporter, ledger
        self._responder, self._backpressure, self._loop = responder, backpressure, loop
        self._sampler = sampler
        self._cancelled_early: set[int] = set()
        self._paused_early: set[int] = set()
        self._begun = link.memory.begun
        self._last_call = 0
        self._admitting = threading.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def run(
        self, execute: Callable[[list[WorkerCall]], Awaitable[None] | None], frame: Execute
    ) -> None:
        """Run one batch, and return when the worker can take the next."""
        begun_ns = monotonic_ns()
        batch = WorkerBatch(frame.batch, begun_ns, begun_ns, begun_ns)
        # The gateway reads these from shared memory. The id goes last, as it makes the time valid.
        self._begun[1] = begun_ns
        self._begun[0] = frame.batch
        if (wake_watchdog := self._state.before_batch) is not None:
            wake_watchdog()
        with self._admitting:
            for request in frame.requests:
                self._admit(batch, request)
        frame.requests.clear()
        if calls := batch.calls:
            batch.ids = tuple(map(_ID, calls))
            self._state.executing = batch
            if self._sampler.needs_waking:
                self._sampler.wake()
            current_batch.set(batch)
            try:
                if (awaitable := execute(calls.copy())) is not None:
                    self._run_async(batch, awaitable)
            except BaseException as error:  # Not even SystemExit may end the worker.
                self._fail(batch, error)
            current_batch.set(None)
            self._state.executing = None
        batch.executing = False
        batch.announced = True
        ended_ns = batch.progress_ns = self._state.progress_ns = monotonic_ns()
        returned, batch.returned = batch.returned, []
        self._link.send(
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
        """Cancel a call, which may still be in the socket behind another batch."""
        with self._admitting:
            if call := self._state.calls.get(id):
                call.cancelled = True
            elif id > self._last_call:
                self._cancelled_early.add(id)
        if call and call.profile is not None:  # The gateway has ended the call's step already.
            self._sampler.publish(call)
            self._link.flush()
        if call and call.rescheduled:  # The gateway will not queue it again.
            self._responder.send(call, None, None, None, True, None)
        self._backpressure.wake()

    def pause(self, id: int, paused: bool) -> None:
        """Pause or resume a call, which may still be in the socket behind another batch."""
        with self._admitting:
            if call := self._state.calls.get(id):
                call.paused, call.buffered_bytes = paused, 0
            elif paused and id > self._last_call:
                self._paused_early.add(id)
            else:
                self._paused_early.discard(id)
        self._backpressure.wake()

    def _admit(self, batch: WorkerBatch, request: Request) -> None:
        """Add a request to the batch, unless it was cancelled or has ended."""
        id = request.call
        if id > self._last_call or id < 0:  # Negative ids fill the idle slots of a sequence batch.
            if id > 0:
                self._last_call = id
            if id in self._cancelled_early:
                self._cancelled_early.remove(id)
                self._paused_early.discard(id)
                batch.returned.append(Response(id, None))
                return
            call = WorkerCall(id, batch, request.inputs, request.outputs, request.options)
            self._state.calls[id] = call
            if id in self._paused_early:
                self._paused_early.remove(id)
                call.paused = True
        elif rescheduled := self._state.calls.get(id):
            call = rescheduled
            call.rejoin(batch, request)
        else:
            return
        if self._state.signature.max_batch_size and request.inputs:
            call.rows = request.inputs[0].shape[0]
        batch.calls.append(call)

    def _run_async(self, batch: WorkerBatch, awaitable: Awaitable[None]) -> None:
        future = self._ledger.open("execute", "async execute", None)
        # A decoupled model takes further requests while this one awaits, as in Triton.
        done = None if self._state.signature.decoupled else threading.Event()
        loop = self._loop.get()
        self._loop.runs_execute = True

        def start() -> None:
            # `create_task` is hooked, and would enter it in the ledger a second time.
            task = asyncio.Task(self._await(batch, future, awaitable, done), loop=loop)
            future.task = weakref.ref(task)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        loop.call_soon_threadsafe(start)
        if done:
            done.wait()

    async def _await(
        self,
        batch: WorkerBatch,
        future: TrackedFuture,
        awaitable: Awaitable[None],
        done: threading.Event | None,
    ) -> None:
        self._ledger.start(future)
        try:
            await awaitable
        except BaseException as error:
            self._fail(batch, error)
            self._ledger.close(future, "failed", summarize(error))
        finally:
            self._ledger.close(future, "done")
            if done:
                done.set()

    def _fail(self, batch: WorkerBatch, error: BaseException) -> None:
        """End the batch's open calls with the exception, or report it if none is open."""
        if isinstance(error, Fault):
            finding = error.finding
        else:
            try:
                finding = self._reporter.explain(
                    EXECUTE_RAISED,
                    error,
                    f"model `{self._reporter.model}` raised",
                    "fix that line, or catch the exception and answer with a TritonError",
                    batch_size=len(batch.ids) if len(batch.ids) > 1 else None,
                )
            except Exception as bug:  # The requests need an answer all the same.
                finding = self._reporter.explain_bug(bug)
        open_calls = batch.calls.copy()
        for call in open_calls:
            self._responder.fail(call, finding)
        if not open_calls and not isinstance(error, SendRefused):
            self._reporter.report(finding, batch.ids)

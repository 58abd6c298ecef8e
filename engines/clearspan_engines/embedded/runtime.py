"""The usual worker, on a thread of a process that it does not own."""

import asyncio
import contextvars
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from time import sleep
from types import FrameType
from typing import Any

from ..findings.catalogue.lifecycles import EXECUTE_RAISED
from ..findings.catalogue.workers import FINALIZE_FAILED, LOAD_FAILED, STALL
from ..findings.finding import Finding
from ..protocol import frames
from ..worker.engine import Engine
from ..worker.instrument.printed_output import capture_output
from ..worker.loop import close_loop
from ..worker.main import WorkerRuntime
from ..worker.threads import embedded_worker
from .host import HOST, EnvironmentChanges
from .memory_link import MemoryLink

# Nothing that these exceptions refer to can still answer a request. Keeping any other could hide a
# dropped sender.
_KEPT_EXCEPTIONS = (EXECUTE_RAISED.name, LOAD_FAILED.name, FINALIZE_FAILED.name)
# After `finalize`, the threads and tasks that requests have started get this long to end or fail.
_LINGER_SECS = 1.0
_POLL_SECS = 0.005
_JOIN_SECS = 2.0

TraceFunction = Callable[[FrameType, Any, Any], Any]


class EmbeddedRuntime(WorkerRuntime):
    """Runs one Python model. The host calls `run` on one thread, and the rest from any other.

    It has no worker detectors and takes no samples. The memory that they would measure is the
    host's, a pause in a debugger is no stall, and a test's inputs are not typical ones.
    """

    def __init__(
        self, load: frames.Load, deliver: Callable[[list[frames.WorkerFrame]], None]
    ) -> None:
        self._memory_link = MemoryLink(deliver)
        super().__init__(self._memory_link, load, None, detectors=())
        self._context.values.due_ns = sys.maxsize
        self._reporter.on_blame = self._keep_exception
        # Each exception is paired with its finding's `traceback`, by which it is looked up.
        self._exceptions: list[tuple[str, BaseException]] = []
        # This is called on the model's thread, before each batch.
        self.before_execute: Callable[[], None] = lambda: None
        # This is set a little after the Ready frame, once the host may use the process again.
        self.load_ended = threading.Event()
        self._undo_environment: Callable[[], None] = lambda: None
        self._threads: list[threading.Thread] = []

    def run(self, *, captures_output: bool = False) -> None:
        """Load the model and serve on this thread, until the Stop frame or `close`."""
        token = embedded_worker.set(self._context)
        with ExitStack() as stack:
            stack.callback(embedded_worker.reset, token)
            self._state.main_thread = threading.current_thread()
            if self._state.main_thread is not threading.main_thread():
                # `get_event_loop` makes a loop only on the main thread, where models expect to be.
                asyncio.set_event_loop(loop := asyncio.new_event_loop())
                stack.callback(_close_if_idle, loop)
            if captures_output:
                stack.callback(vars(sys).update, stdout=sys.stdout, stderr=sys.stderr)
                capture_output(self._reporter)
            try:
                self._run_model(self._work_frames())
            except Exception as error:  # The host is waiting for a frame.
                self._ask_for_replacement(error)

    def send(self, frame: frames.Frame) -> None:
        """Give the worker one of the gateway's frames. Raises ENCODING_ERRORS."""
        self.activate()
        self._memory_link.give(frame)

    def activate(self) -> None:
        """Put this model's modules in place, because its code is about to run."""
        HOST.activate(self._context)

    def catch_up(self, then: Callable[[], None]) -> None:
        """Send every finding that is certain by now, and call `then` from another thread."""

        def flush() -> None:
            try:
                self._context.failures.review()
                self._link.flush()
            finally:
                then()

        if self._threads:
            self._reporter.soon(flush)
        else:  # It never started.
            then()

    def trace_with(self, trace: TraceFunction | None) -> None:
        """Have a debugger that traces only the host's thread see the model's files too."""
        is_model_file = self._reporter.places.is_model_file

        def trace_model(frame: FrameType, event: str, argument: Any) -> Any:
            wanted = is_model_file(frame.f_code.co_filename)
            return trace(frame, event, argument) if trace and wanted else None

        def install() -> None:
            present = sys.gettrace()  # Coverage and an IDE trace every thread by themselves.
            if present is None or getattr(present, "__code__", None) is trace_model.__code__:
                sys.settrace(trace_model if trace else None)

        def install_everywhere() -> None:
            install()
            if trace or self._context.loop.running:
                self._context.loop.get().call_soon_threadsafe(install)

        self.before_execute = install_everywhere

    def is_ready(self) -> bool:
        """Run the model's `is_ready` on this thread, if it has one."""
        engine = self._engine
        if engine is None or not engine.has_readiness_check():
            return engine is not None
        self.activate()
        context = contextvars.Context()
        context.run(embedded_worker.set, self._context)
        return context.run(engine.is_ready)

    def exception_behind(self, finding: Finding) -> BaseException | None:
        """Return the exception that a finding reports, with its frames, if it was kept."""
        kept = reversed(self._exceptions)
        return next((error for text, error in kept if text == finding.traceback), None)

    def explain_stall(self, waited_secs: float, hint: str) -> Finding:
        """Make a finding that names the line at which the model is waiting."""
        stacks, places = self._context.stacks, self._reporter.places
        if batches := self._state.open_batches():
            site = stacks.locate_batch(min(batches, key=lambda batch: batch.id))[0]
        else:
            site = stacks.locate_load()[0]._replace(doing="`finalize` is still running")
        message = (
            f"model `{self._reporter.model}` has made no progress for {waited_secs:g} s: "
            + site.doing
            + (f" at {places.show(site.place)}" if site.place else "")
        )
        return places.point(self._reporter.finding(STALL, message, hint), site.place)

    def close(self) -> None:
        """Stop the worker's own threads, and undo its changes to the process."""
        self._memory_link.close()
        self._watchdog.stop()
        # The watchdog uses the event loop, so it has to end first.
        for thread in self._threads:
            thread.join(_JOIN_SECS)
        self._context.loop.stop(_JOIN_SECS)
        HOST.remove(self._context)
        self._undo_environment()
        self._engine = None
        self._exceptions.clear()

    def _start_threads(self) -> list[threading.Thread]:
        self._threads = super()._start_threads()
        return self._threads

    def _work_frames(self) -> Iterator[frames.WorkFrame]:
        for frame in self._link.work_frames():
            if isinstance(frame, frames.Execute):
                self.before_execute()
            yield frame

    def _load(self, work: Iterator[frames.WorkFrame]) -> Engine | None:
        with ExitStack() as stack:
            stack.callback(self.load_ended.set)
            stack.callback(self._end_load, EnvironmentChanges())
            # As in a worker, a model that parses its arguments finds none, and not pytest's.
            stack.callback(setattr, sys, "argv", sys.argv)
            sys.argv = sys.argv[:1]
            HOST.add(self._context)
            return super()._load(work)

    def _end_load(self, changes: EnvironmentChanges) -> None:
        self._undo_environment = changes.find()
        HOST.loaded(self._context)

    def _finalize(self, engine: Engine) -> None:
        try:
            engine.finalize()
        except BaseException as error:
            lead = f"`finalize` of model `{self._reporter.model}` raised"
            self._reporter.report(
                self._reporter.explain(FINALIZE_FAILED, error, lead, "fix that line")
            )
        # The polls are counted, because a test may have frozen the clock.
        for _ in range(round(_LINGER_SECS / _POLL_SECS)):
            if not any(future.batch for future in self._context.ledger.live.copy().values()):
                break
            sleep(_POLL_SECS)
        if self._context.failures.has_suspects():
            gc.collect()  # An exception that nobody has read shows when its future is collected.

    def _keep_exception(self, finding: Finding, error: BaseException) -> None:
        if finding.code in _KEPT_EXCEPTIONS:
            self._exceptions.append((finding.traceback, error))


def _close_if_idle(loop: asyncio.AbstractEventLoop) -> None:
    """Close the loop of the model's thread, unless the model has, or runs it on another thread."""
    if not (loop.is_running() or loop.is_closed()):
        close_loop(loop)

"""The worker's life: load the model, run batches, stop.

The gateway sends Load, Initialize, any number of Execute frames, and Stop. The main thread handles
them in that order, so the model is imported and run on the main thread, as in Triton. The `side`
thread reads what cannot wait for `execute`, such as cancellations. The `watchdog` thread does the
periodic work and samples stacks, and the `loop` thread starts only for async code.

Instances that share weights each do all this on a thread, which `instance_threads.py` starts.
"""

import atexit
import faulthandler
import os
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic_ns
from typing import Any, NoReturn

from ..findings.catalogue.workers import LOAD_FAILED, WORKER_CRASHED
from ..findings.finding import Fault, Finding
from ..protocol import frames, queries
from ..protocol.input_loans import BorrowError
from .context import WorkerContext
from .detectors import WORKER_DETECTORS
from .detectors.base import WorkerDetector
from .engine import Engine, open_engine
from .instance_threads import host_instances, is_asked_for_threads
from .instrument.hooks import install_hooks
from .instrument.model_spans import capture_spans
from .instrument.printed_output import capture_output
from .link import Link
from .places import summarize
from .shared_objects import SharedObjects
from .threads import embedded_worker, start_own_thread
from .watchdog import Watchdog


class WorkerRuntime:
    """Runs the threads of a worker, and hands each frame from the gateway to its part."""

    def __init__(
        self,
        link: Link,
        load: frames.Load,
        dump_fd: int | None,
        detectors: Sequence[type[WorkerDetector]] = WORKER_DETECTORS,
        shared: SharedObjects | None = None,
    ) -> None:
        self._context = context = WorkerContext(link, load, shared=shared)
        self._link, self._state, self._reporter = link, context.state, context.reporter
        self._executor = context.executor
        parts = context.state, context.reporter, context.stacks
        self._detectors = [kind(*parts) for kind in detectors]
        self._watchdog = Watchdog(
            link,
            *parts,
            context.failures,
            context.ledger,
            context.sampler,
            self._detectors,
            dump_fd,
        )
        self._engine: Engine | None = None

    def serve(self, work: Iterator[frames.WorkFrame]) -> None:
        """Take over this process, and run the model in it."""
        context = self._context
        install_hooks(lambda: context)
        capture_output(self._reporter)
        capture_spans(self._reporter)
        self._run_model(work)

    def serve_on_thread(self, work: Iterator[frames.WorkFrame]) -> None:
        """Run the model on this thread, beside other instances of it."""
        embedded_worker.set(self._context)
        self._state.main_thread = threading.current_thread()
        try:
            self._run_model(work)
        finally:
            self._watchdog.stop()

    def _run_model(self, work: Iterator[frames.WorkFrame]) -> None:
        """Load the model, then run batches on this thread until the gateway says to stop."""
        self._start_threads()
        engine = self._engine = self._load(work)
        if engine is None:
            return
        if engine.runs_models_code:
            self._context.sampler.enable()
        idle_hook = WorkerDetector.after_batch
        batch_detectors = [d for d in self._detectors if type(d).after_batch is not idle_hook]
        values = self._context.values
        try:
            for frame in work:
                if not isinstance(frame, frames.Execute):
                    break
                count = len(frame.requests)
                if monotonic_ns() >= values.due_ns:
                    values.take_inputs(frame.requests)
                self._executor.run(engine.execute, frame)
                for detector in batch_detectors:
                    try:
                        detector.after_batch(count)
                    except Exception as error:  # A detector's bug must not cost the worker.
                        self._reporter.report_bug(error)
        except BorrowError as error:
            self._reporter.retire(_cannot_borrow(self._reporter.load, error))
        except Exception as error:
            self._ask_for_replacement(error)
            raise
        self._finalize(engine)

    def _start_threads(self) -> list[threading.Thread]:
        return [
            start_own_thread("side", self._read_side, self._ask_for_replacement),
            start_own_thread("watchdog", self._watchdog.run, self._ask_for_replacement),
        ]

    def _finalize(self, engine: Engine) -> None:
        try:
            engine.finalize()
        except BaseException as error:
            self._reporter.log("error", "worker", f"finalize raised {summarize(error)}")

    def _load(self, work: Iterator[frames.WorkFrame]) -> Engine | None:
        """Import and initialize the model. Return None if it failed, or if the gateway gave up."""
        load = self._reporter.load
        stage = "while it was being imported"
        try:
            engine = open_engine(self._context)
            stage = "while completing its config"
            config = engine.complete_config(load.config) if load.complete_config else None
            self._link.send(frames.Imported(config))
            self._state.loading = False  # Waiting for the gateway is not a stall.
            frame = next(work, None)
            if not isinstance(frame, frames.Initialize):
                return None
            stage = "in `initialize`"
            self._state.progress_ns, self._state.loading = monotonic_ns(), True
            self._state.signature = frame.signature
            engine.initialize(frame.config)
        except Fault as fault:
            self._link.send(frames.LoadFailed(self._reporter.reword(fault.finding)))
            return None
        except BaseException as error:
            lead = f"model `{self._reporter.model}` failed to load: {stage}, it raised"
            finding = self._reporter.explain(LOAD_FAILED, error, lead, _load_hint(load.engine))
            self._link.send(frames.LoadFailed(finding))
            return None
        self._state.loading = False
        self._link.send(frames.Ready(engine.has_readiness_check()))
        return engine

    def _ask_for_replacement(self, error: BaseException) -> None:
        """Ask to be replaced, because a thread that the worker cannot do without has failed."""
        with suppress(OSError):  # The gateway has gone, and this process is about to follow.
            self._link.send(frames.Unfit(self._reporter.explain_bug(error)))

    def _read_side(self) -> None:
        for frame in self._link.side_frames(self._context.sampler.catch_up):
            try:
                self._on_side_frame(frame)
            except Exception as error:  # The frames behind it belong to other requests.
                self._reporter.report_bug(error)
            del frame

    def _on_side_frame(self, frame: frames.SideFrame) -> None:
        match frame:
            case frames.Response():
                self._context.bls.deliver(frame)
            case frames.Cancel():
                self._executor.cancel(frame.call)
            case frames.Pause():
                self._executor.pause(frame.call, frame.paused)
            case frames.Answer():
                self._context.bls.answer(frame)
            case frames.Ask():  # `is_ready` is the model's code, and must not block this thread.
                start_own_thread("answer", partial(self._answer, frame), self._reporter.report_bug)

    def _answer(self, ask: frames.Ask) -> None:
        try:
            self._link.send(frames.Answer(ask.id, self._evaluate(ask.query)))
        except BaseException as error:  # The model's `is_ready` may call `sys.exit`.
            self._link.send(frames.Answer(ask.id, error=summarize(error)))

    def _evaluate(self, query: object) -> Any:
        calls, line_of = list(self._state.calls.values()), self._context.stacks.line_of
        match query:
            case queries.LocateCalls():
                return {call.id: line_of(call.batch) for call in calls}
            case queries.LocateExecution():
                batch = self._state.executing or next((call.batch for call in calls), None)
                return line_of(batch) if batch else ""
            case queries.CountFutures():
                return Counter(future.kind for future in self._context.ledger.live.copy().values())
            case queries.CollectMetrics():
                return self._engine.collect_metrics() if self._engine else None
        return self._engine is not None and self._engine.is_ready()


def _load_hint(engine: str) -> str:
    """Return the hint for an exception that `Reporter.hint_for` has nothing better for."""
    what = "that line" if engine == "python" else "the model's file or config"
    return f"fix {what}, then load the model again"


def _cannot_borrow(load: frames.Load, error: BorrowError) -> Finding:
    return WORKER_CRASHED(
        f"a worker of model `{load.model}` was replaced, because it could not map a large input "
        f"into its memory: {error}",
        "look for files, sockets or memory that the model opens for each request and never frees",
        model=load.model,
        version=load.version,
    )


def _trace_exits(dump_fd: int) -> Callable[[int], NoReturn]:
    """Make `os._exit` dump the stack, as a crash does, and return the original function."""
    pid, exit_now = os.getpid(), os._exit

    def dump_and_exit(status: int) -> NoReturn:
        if os.getpid() == pid:  # Forked children normally end this way.
            with suppress(OSError):
                os.write(dump_fd, b"Fatal Python error: os._exit was called\n\n")
                faulthandler.dump_traceback(dump_fd)
        exit_now(status)

    os._exit = dump_and_exit
    return exit_now


def _serve_on_thread(dump_fd: int, link: Link, shared: SharedObjects) -> None:
    work = link.work_frames()
    load = next(work, None)
    if isinstance(load, frames.Load):
        WorkerRuntime(link, load, dump_fd, shared=shared).serve_on_thread(work)


def run(work_fd: int, side_fd: int, loan_fd: int, memory_fd: int, dump_fd: int) -> NoReturn:
    """Serve on the descriptors that the gateway passed, then end the process."""
    faulthandler.enable(dump_fd)
    # With every core busy, a worker that wakes would push out the gateway, which all requests
    # wait for. Under this policy it has the same share of the cores, but waits its turn.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    exit_now = _trace_exits(dump_fd)
    with socket.socket(fileno=os.dup(work_fd)) as first:
        if is_asked_for_threads(first):
            host_instances(first, partial(_serve_on_thread, dump_fd))
            exit_now(0)
    link = Link(work_fd, side_fd, loan_fd, memory_fd)
    work = link.work_frames()
    load = next(work, None)
    if isinstance(load, frames.Load):
        WorkerRuntime(link, load, dump_fd).serve(work)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    link.flush()
    exit_now(0)  # A thread that the model left running must not keep the process alive.

"""Enters the model's tasks, threads and pool jobs in the ledger, with no help from the model.

The hooks are on the standard library's classes, so they also see the event loops and pools that a
model makes for itself. In a process that embeds workers, they leave the host's own code alone.

Here `future` is always an entry of the ledger, and `promise` is a `concurrent.futures.Future`.
"""

import asyncio
import concurrent.futures.thread
import logging
import os
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial, wraps
from typing import Any, Protocol

from ..ledger import Ledger
from ..places import is_our_own
from ..reporter import Reporter
from ..state import FutureFailure, TrackedFuture, current_batch
from ..threads import embedded_worker
from .failures import FailureTracker

_local = threading.local()
_undo: list[Callable[[], object]] = []


class HookedWorker(Protocol):
    """The parts of a worker that the hooks report to."""

    ledger: Ledger
    failures: FailureTracker
    reporter: Reporter


FindWorker = Callable[[], HookedWorker | None]


def install_hooks(find_worker: FindWorker) -> None:
    """Patch asyncio, threading and concurrent.futures.

    `find_worker` returns the worker that the running code belongs to, or None to leave it alone.
    """
    for hook in (_hook_tasks, _hook_threads, _hook_pools, _hook_concurrent_futures):
        hook(find_worker)


def remove_hooks() -> None:
    while _undo:
        _undo.pop()()


os.register_at_fork(after_in_child=remove_hooks)  # A forked child must not use the socket.


def _replace(owner: type, name: str, hook: Callable[..., Any]) -> None:
    _undo.append(partial(setattr, owner, name, getattr(owner, name)))
    setattr(owner, name, hook)


def _name_of(code: Any) -> str:
    while isinstance(code, partial):
        code = code.func
    name = getattr(code, "__qualname__", type(code).__name__)
    return str(name).removeprefix("TritonPythonModel.")


def _add_untracked(worker: HookedWorker, error: BaseException) -> None:
    """Record an exception from a callback, which has no entry in the ledger until now."""
    name = traceback.extract_tb(error.__traceback__)[-1].name
    worker.failures.add(worker.ledger.open("job", name, None), error, unhandled=True)


def _is_from_our_code(error: BaseException) -> bool:
    """Return whether an exception came out of one of the worker's own tasks or callbacks."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    outermost = next((f for f in frames if "/asyncio/" not in f.f_code.co_filename), None)
    return outermost is not None and is_our_own(outermost)


def _hook_tasks(find_worker: FindWorker) -> None:
    create_task = asyncio.BaseEventLoop.create_task
    call_exception_handler = asyncio.BaseEventLoop.call_exception_handler

    def finished(worker: HookedWorker, future: TrackedFuture, task: Any) -> None:
        ledger, failures = worker.ledger, worker.failures
        # Reading `_exception` does not count as handling it, as calling `exception()` would.
        if task.cancelled():
            ledger.close(future, "cancelled")
        elif task._exception is None:
            ledger.close(future, "done")
        else:
            task._clearspan_failure = failures.add(future, task._exception, task=task)
            _local.failed = (id(task._exception), task._clearspan_failure, failures)

    def create_tracked_task(loop: Any, coroutine: Any, **options: Any) -> Any:
        if (worker := find_worker()) is None:
            return create_task(loop, coroutine, **options)
        ledger = worker.ledger
        future = ledger.open("task", _name_of(coroutine), worker.reporter.places.caller())
        try:
            loop.call_soon(ledger.start, future)  # This runs just before the task's first step.
            task: Any = create_task(loop, coroutine, **options)
        except BaseException:
            ledger.close(future, "cancelled")
            raise
        future.task = weakref.ref(task)
        task._clearspan_future, task._clearspan_worker = future, worker
        task.add_done_callback(partial(finished, worker, future))
        return task

    def handle_exception(loop: Any, context: dict[str, Any]) -> None:
        """asyncio calls this when it collects a task that failed unseen, or never finished."""
        task = context.get("future") or context.get("task")
        # The collector may run on a thread that is not the task's worker's.
        if (worker := getattr(task, "_clearspan_worker", None) or find_worker()) is None:
            call_exception_handler(loop, context)
            return
        ledger, failures, reporter = worker.ledger, worker.failures, worker.reporter
        if failure := getattr(task, "_clearspan_failure", None):
            failures.confirm_unhandled(failure)
            if failure.concerns_model() and loop.get_exception_handler() is None:
                return  # The finding replaces asyncio's log message.
        elif task is not None and hasattr(task, "_clearspan_future") and not task.done():
            ledger.close(task._clearspan_future, "leaked", "collected before it finished")
        elif (error := context.get("exception")) and reporter.places.raised_at(error):
            # A callback raised, or nobody awaited a plain future, as from `run_in_executor`.
            _add_untracked(worker, error)
            if loop.get_exception_handler() is None:
                return
        elif error is not None and _is_from_our_code(error):
            reporter.report_bug(error)
            return
        call_exception_handler(loop, context)

    _replace(asyncio.BaseEventLoop, "create_task", create_tracked_task)
    _replace(asyncio.BaseEventLoop, "call_exception_handler", handle_exception)


def _hook_threads(find_worker: FindWorker) -> None:
    start_untracked = threading.Thread.start
    host_hook = threading.excepthook

    def start_tracked(thread: Any) -> None:
        # A model may leave its threads running, and they must not keep the host from exiting.
        if (embedded := embedded_worker.get()) and thread.ident is None:
            thread.daemon = True
        # A pool's jobs are tracked, and its threads are not.
        if getattr(_local, "submitting", False) or (worker := find_worker()) is None:
            return start_untracked(thread)
        ledger, failures, reporter = worker.ledger, worker.failures, worker.reporter
        run = thread.run
        code = getattr(thread, "_target", None) or run
        future = ledger.open("thread", _name_of(code), reporter.places.caller())

        def run_tracked() -> None:
            del thread.run  # The cycle would keep the thread's senders from being collected.
            embedded_worker.set(embedded)
            current_batch.set(future.batch)
            ledger.start(future)
            try:
                run()
            except SystemExit:
                raise
            except BaseException as error:
                failure = failures.add(future, error, unhandled=True)
                usual_hook = host_hook if embedded else threading.__excepthook__
                if not failure.concerns_model() or threading.excepthook is not usual_hook:
                    raise
            finally:
                ledger.close(future, "done")

        thread.run = run_tracked
        try:
            return start_untracked(thread)
        except BaseException:
            ledger.close(future, "cancelled")
            raise

    _replace(threading.Thread, "start", start_tracked)


def _hook_pools(find_worker: FindWorker) -> None:
    submit = ThreadPoolExecutor.submit

    def run_tracked(
        worker: HookedWorker, embedded: object, future: TrackedFuture, job: Callable[[], Any]
    ) -> Any:
        ledger, failures = worker.ledger, worker.failures
        token = embedded_worker.set(embedded)
        current_batch.set(future.batch)
        ledger.start(future)
        try:
            return job()
        except BaseException as error:
            _local.failed = (id(error), failures.add(future, error), failures)
            raise
        finally:
            ledger.close(future, "done")
            embedded_worker.reset(token)  # The pool may also run the host's jobs.

    def submit_tracked(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (worker := find_worker()) is None:
            return submit(pool, function, *args, **kwargs)
        ledger, job = worker.ledger, partial(function, *args, **kwargs)
        future = ledger.open("job", _name_of(function), worker.reporter.places.caller())
        _local.submitting = True
        try:
            result = submit(pool, run_tracked, worker, embedded_worker.get(), future, job)
        except BaseException:
            ledger.close(future, "cancelled")
            raise
        finally:
            _local.submitting = False
        if embedded_worker.get():
            _exempt_from_exit(pool)
        # This has an effect only if the job never ran.
        result.add_done_callback(lambda _: ledger.close(future, "cancelled"))
        return result

    _replace(ThreadPoolExecutor, "submit", submit_tracked)


def _exempt_from_exit(pool: Any) -> None:
    """Keep a job that never ends from hanging the host, which joins even a pool's daemons."""
    joined_at_exit = getattr(concurrent.futures.thread, "_threads_queues", {})
    for thread in list(pool._threads):
        if thread.daemon:
            joined_at_exit.pop(thread, None)


def _hook_concurrent_futures(find_worker: FindWorker) -> None:
    """See whether the model reads what a pool or `run_coroutine_threadsafe` caught for it."""
    set_exception = Future.set_exception

    def set_watched(promise: Any, error: BaseException | None) -> None:
        error_id, failure, failures = _local.__dict__.pop("failed", (0, None, None))
        if error_id == id(error):
            failure.unread = True
            promise._clearspan_failure = failure
            weakref.finalize(promise, collected, failures, failure).atexit = False
        set_exception(promise, error)

    def collected(failures: FailureTracker, failure: FutureFailure) -> None:
        # A model that stops at the first failure of several jobs has not ignored the others.
        batch = failure.future.batch
        if failure.unread and not (batch and batch.read_a_failure):
            failures.confirm_unhandled(failure)

    def noting(read: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(read)
        def read_and_note(promise: Any, timeout: float | None = None) -> Any:
            try:
                return read(promise, timeout)
            finally:
                if failure := promise.__dict__.get("_clearspan_failure"):
                    failure.unread = False
                    if failure.future.batch:
                        failure.future.batch.read_a_failure = True
                del promise  # The exception's traceback would otherwise keep it alive.

        return read_and_note

    def callback_raised(record: logging.LogRecord) -> bool:
        """Catch an exception from a promise's callback, which the promise would only log."""
        error, worker = record.exc_info and record.exc_info[1], find_worker()
        if error and worker and worker.reporter.places.raised_at(error):
            _add_untracked(worker, error)
        return True

    logger = logging.getLogger("concurrent.futures")
    logger.addFilter(callback_raised)
    _undo.append(partial(logger.removeFilter, callback_raised))
    _replace(Future, "set_exception", set_watched)
    _replace(Future, "result", noting(Future.result))
    _replace(Future, "exception", noting(Future.exception))

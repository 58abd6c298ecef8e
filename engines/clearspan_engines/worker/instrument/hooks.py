"""Enters the model's tasks, threads and pool jobs in the ledger, with no help from the model.

The hooks are on the standard library's classes, so they also see the event loops and pools that a
model makes for itself. They change only this worker process.

Here `future` is always an entry of the ledger, and `promise` is a `concurrent.futures.Future`.
"""

import asyncio
import logging
import os
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial, wraps
from typing import Any

from ..ledger import Ledger
from ..places import is_our_own
from ..reporter import Reporter
from ..state import FutureFailure, TrackedFuture, current_batch
from ..threads import start_untracked
from .failures import FailureTracker

_local = threading.local()


def install_hooks(ledger: Ledger, failures: FailureTracker, reporter: Reporter) -> None:
    """Patch asyncio, threading and concurrent.futures for the rest of this process's life."""
    for hook in (_hook_tasks, _hook_threads, _hook_pools, _hook_concurrent_futures):
        hook(ledger, failures, reporter)


def _replace(owner: type, name: str, hook: Callable[..., Any]) -> None:
    """Install a hook. A forked child gets the original back, as it must not use the socket."""
    os.register_at_fork(after_in_child=partial(setattr, owner, name, getattr(owner, name)))
    setattr(owner, name, hook)


def _name_of(code: Any) -> str:
    while isinstance(code, partial):
        code = code.func
    name = getattr(code, "__qualname__", type(code).__name__)
    return str(name).removeprefix("TritonPythonModel.")


def _add_untracked(ledger: Ledger, failures: FailureTracker, error: BaseException) -> None:
    """Record an exception from a callback, which has no entry in the ledger until now."""
    name = traceback.extract_tb(error.__traceback__)[-1].name
    failures.add(ledger.open("job", name, None), error, unhandled=True)


def _is_from_our_code(error: BaseException) -> bool:
    """Return whether an exception came out of one of the worker's own tasks or callbacks."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    outermost = next((f for f in frames if "/asyncio/" not in f.f_code.co_filename), None)
    return outermost is not None and is_our_own(outermost)


def _hook_tasks(ledger: Ledger, failures: FailureTracker, reporter: Reporter) -> None:
    create_task = asyncio.BaseEventLoop.create_task
    call_exception_handler = asyncio.BaseEventLoop.call_exception_handler

    def finished(future: TrackedFuture, task: Any) -> None:
        # Reading `_exception` does not count as handling it, as calling `exception()` would.
        if task.cancelled():
            ledger.close(future, "cancelled")
        elif task._exception is None:
            ledger.close(future, "done")
        else:
            task._clearspan_failure = failures.add(future, task._exception, task=task)
            _local.failed = (id(task._exception), task._clearspan_failure)

    def create_tracked_task(loop: Any, coroutine: Any, **options: Any) -> Any:
        future = ledger.open("task", _name_of(coroutine), reporter.places.caller())
        try:
            loop.call_soon(ledger.start, future)  # This runs just before the task's first step.
            task: Any = create_task(loop, coroutine, **options)
        except BaseException:
            ledger.close(future, "cancelled")
            raise
        future.task = weakref.ref(task)
        task._clearspan_future = future
        task.add_done_callback(partial(finished, future))
        return task

    def handle_exception(loop: Any, context: dict[str, Any]) -> None:
        """asyncio calls this when it collects a task that failed unseen, or never finished."""
        task = context.get("future") or context.get("task")
        if failure := getattr(task, "_clearspan_failure", None):
            failures.confirm_unhandled(failure)
            if failure.concerns_model() and loop.get_exception_handler() is None:
                return  # The finding replaces asyncio's log message.
        elif task is not None and hasattr(task, "_clearspan_future") and not task.done():
            ledger.close(task._clearspan_future, "leaked", "collected before it finished")
        elif (error := context.get("exception")) and reporter.places.raised_at(error):
            # A callback raised, or nobody awaited a plain future, as from `run_in_executor`.
            _add_untracked(ledger, failures, error)
            if loop.get_exception_handler() is None:
                return
        elif error is not None and _is_from_our_code(error):
            reporter.report_bug(error)
            return
        call_exception_handler(loop, context)

    _replace(asyncio.BaseEventLoop, "create_task", create_tracked_task)
    _replace(asyncio.BaseEventLoop, "call_exception_handler", handle_exception)


def _hook_threads(ledger: Ledger, failures: FailureTracker, reporter: Reporter) -> None:
    def start_tracked(thread: Any) -> None:
        if getattr(_local, "submitting", False):
            return start_untracked(thread)  # A pool's jobs are tracked, and its threads are not.
        run = thread.run
        code = getattr(thread, "_target", None) or run
        future = ledger.open("thread", _name_of(code), reporter.places.caller())

        def run_tracked() -> None:
            del thread.run  # The cycle would keep the thread's senders from being collected.
            current_batch.set(future.batch)
            ledger.start(future)
            try:
                run()
            except SystemExit:
                raise
            except BaseException as error:
                failure = failures.add(future, error, unhandled=True)
                if (
                    not failure.concerns_model()
                    or threading.excepthook is not threading.__excepthook__
                ):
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


def _hook_pools(ledger: Ledger, failures: FailureTracker, reporter: Reporter) -> None:
    submit = ThreadPoolExecutor.submit

    def run_tracked(future: TrackedFuture, job: Callable[[], Any]) -> Any:
        current_batch.set(future.batch)
        ledger.start(future)
        try:
            return job()
        except BaseException as error:
            _local.failed = (id(error), failures.add(future, error))
            raise
        finally:
            ledger.close(future, "done")

    def submit_tracked(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        future = ledger.open("job", _name_of(function), reporter.places.caller())
        _local.submitting = True
        try:
            result = submit(pool, run_tracked, future, partial(function, *args, **kwargs))
        except BaseException:
            ledger.close(future, "cancelled")
            raise
        finally:
            _local.submitting = False
        # This has an effect only if the job never ran.
        result.add_done_callback(lambda _: ledger.close(future, "cancelled"))
        return result

    _replace(ThreadPoolExecutor, "submit", submit_tracked)


def _hook_concurrent_futures(ledger: Ledger, failures: FailureTracker, reporter: Reporter) -> None:
    """See whether the model reads what a pool or `run_coroutine_threadsafe` caught for it."""
    set_exception = Future.set_exception

    def set_watched(promise: Any, error: BaseException | None) -> None:
        error_id, failure = _local.__dict__.pop("failed", (0, None))
        if error_id == id(error):
            failure.unread = True
            promise._clearspan_failure = failure
            weakref.finalize(promise, collected, failure).atexit = False
        set_exception(promise, error)

    def collected(failure: FutureFailure) -> None:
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
        if (error := record.exc_info and record.exc_info[1]) and reporter.places.raised_at(error):
            _add_untracked(ledger, failures, error)
        return True

    logger = logging.getLogger("concurrent.futures")
    logger.addFilter(callback_raised)
    os.register_at_fork(after_in_child=partial(logger.removeFilter, callback_raised))
    _replace(Future, "set_exception", set_watched)
    _replace(Future, "result", noting(Future.result))
    _replace(Future, "exception", noting(Future.exception))

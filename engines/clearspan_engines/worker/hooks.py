"""Enters the model's tasks, threads and pool jobs in the ledger, with no help from the model.

The hooks are on the standard library's classes, so they also see the event loops and pools that
a model makes for itself. They change only this worker process.
"""

import asyncio
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from .failures import Failures
from .ledger import Future, Ledger, current_batch
from .places import Places
from .threads import start_untracked

_local = threading.local()


def _name_of(code: Any) -> str:
    while isinstance(code, partial):
        code = code.func
    name = getattr(code, "__qualname__", type(code).__name__)
    return str(name).removeprefix("TritonPythonModel.")


def hook_tasks(ledger: Ledger, failures: Failures, places: Places) -> None:
    create_task = asyncio.BaseEventLoop.create_task
    call_exception_handler = asyncio.BaseEventLoop.call_exception_handler

    def finished(future: Future, task: Any) -> None:
        # Reading `_exception` does not count as handling it, as calling `exception()` would.
        if task.cancelled():
            ledger.close(future, "cancelled")
        elif task._exception is None:
            ledger.close(future, "done")
        else:
            task._clearspan_failure = failures.add(future, task._exception, task=task)

    def create_tracked_task(loop: Any, coroutine: Any, **options: Any) -> Any:
        future = ledger.open("task", _name_of(coroutine), places.caller())
        try:
            loop.call_soon(ledger.start, future)  # just before the task's first step
            task: Any = create_task(loop, coroutine, **options)
        except BaseException:
            ledger.close(future, "cancelled")
            raise
        future.task = weakref.ref(task)
        task._clearspan_future = future
        task.add_done_callback(partial(finished, future))
        return task

    def handle_exception(loop: Any, context: dict[str, Any]) -> None:
        """asyncio comes here when it collects a task that failed unseen, or never finished."""
        task = context.get("future") or context.get("task")
        if failure := getattr(task, "_clearspan_failure", None):
            failures.confirm_unhandled(failure)
            if failure.is_models and loop.get_exception_handler() is None:
                return  # the finding says it better
        elif task is not None and hasattr(task, "_clearspan_future") and not task.done():
            ledger.close(task._clearspan_future, "leaked", "collected before it finished")
        call_exception_handler(loop, context)

    loop_class: Any = asyncio.BaseEventLoop
    loop_class.create_task = create_tracked_task
    loop_class.call_exception_handler = handle_exception


def hook_threads(ledger: Ledger, failures: Failures, places: Places) -> None:
    def start_tracked(thread: Any) -> None:
        if getattr(_local, "submitting", False):
            return start_untracked(thread)  # a pool's thread: its jobs are tracked instead
        run = thread.run
        code = getattr(thread, "_target", None) or run
        future = ledger.open("thread", _name_of(code), places.caller())

        def run_tracked() -> None:
            del thread.run  # or the cycle would keep the thread's senders from being collected
            current_batch.set(future.batch)
            ledger.start(future)
            try:
                run()
            except SystemExit:
                raise
            except BaseException as error:
                failure = failures.add(future, error, unhandled=True)
                if not failure.is_models or threading.excepthook is not threading.__excepthook__:
                    raise
            finally:
                ledger.close(future, "done")

        thread.run = run_tracked
        try:
            return start_untracked(thread)
        except BaseException:
            ledger.close(future, "cancelled")
            raise

    thread_class: Any = threading.Thread
    thread_class.start = start_tracked


def hook_pools(ledger: Ledger, failures: Failures, places: Places) -> None:
    submit = ThreadPoolExecutor.submit

    def run_tracked(future: Future, job: Callable[[], Any]) -> Any:
        current_batch.set(future.batch)
        ledger.start(future)
        try:
            return job()
        except BaseException as error:
            failures.add(future, error)
            raise
        finally:
            ledger.close(future, "done")

    def submit_tracked(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        future = ledger.open("job", _name_of(function), places.caller())
        _local.submitting = True
        try:
            result = submit(pool, run_tracked, future, partial(function, *args, **kwargs))
        except BaseException:
            ledger.close(future, "cancelled")
            raise
        finally:
            _local.submitting = False
        result.add_done_callback(lambda _: ledger.close(future, "cancelled"))  # if it never ran
        return result

    pool_class: Any = ThreadPoolExecutor
    pool_class.submit = submit_tracked

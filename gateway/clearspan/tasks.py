"""Background work whose exceptions are always reported.

asyncio reports a task's exception only when the task is garbage-collected, so the failure of a
task that some object still refers to goes unseen. Everything here passes exceptions at once to the
loop's exception handler, which the server turns into `internal_error` findings.
"""

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from clearspan_engines.findings.finding import Fault

T = TypeVar("T")

# A failed loop starts again after this pause, so that a lasting failure does not spin.
_RERUN_SECS = 1.0


def report_exception(error: BaseException) -> None:
    """Report an exception that no caller can handle. This must run on the event loop."""
    context = {"message": "background work failed", "exception": error}
    asyncio.get_running_loop().call_exception_handler(context | {"task": asyncio.current_task()})


@contextmanager
def reporting_exceptions() -> Iterator[None]:
    """Report an exception in the block, and go on with the code after it."""
    try:
        yield
    except Exception as error:
        report_exception(error)


@contextmanager
def reporting_thread_exceptions() -> Iterator[None]:
    """Do the same as `reporting_exceptions`, in code that runs off the event loop."""
    try:
        yield
    except Exception:
        threading.excepthook(threading.ExceptHookArgs((*sys.exc_info(), None)))


def start_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Like `asyncio.create_task`, but an exception is reported as soon as it ends the task.

    A Fault is not reported: it is an expected outcome, meant for the code that awaits the task.
    """
    task = asyncio.create_task(work)
    task.add_done_callback(_report_failure)
    return task


async def rerun_on_error(work: Callable[[], Awaitable[object]]) -> None:
    """Run a long-lived loop until it returns, and start it again whenever it raises."""
    while True:
        with reporting_exceptions():
            await work()
            return
        await asyncio.sleep(_RERUN_SECS)


async def sleep_until_next_second() -> None:
    """Sleep for about a second, until the loop's clock shows a whole one.

    The ticks of all who sleep this way fall together, so an idle server wakes once for them all.
    """
    now = asyncio.get_running_loop().time()
    await asyncio.sleep(round(now) + 1 - now)


def _report_failure(task: asyncio.Task[Any]) -> None:
    error = None if task.cancelled() else task.exception()
    if error is not None and not isinstance(error, Fault):
        report_exception(error)


class Tasks:
    """A set of background tasks. It holds each while it runs, which the event loop does not."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task with `start_task`, and keep it until it ends."""
        task = start_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def wait(self) -> None:
        """Wait for the tasks that are running now, however they end."""
        await asyncio.gather(*self._running, return_exceptions=True)

    async def cancel(self) -> None:
        """Cancel the tasks, and wait until they have ended."""
        for task in self._running:
            task.cancel()
        await self.wait()

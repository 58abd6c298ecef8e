"""Turns the exceptions that nothing in the gateway caught into `internal_error` findings."""

import asyncio
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

# asyncio's context has one of these keys if the exception came from a task or a callback.
_OUR_CODE = {"task", "future", "handle"}


@contextmanager
def uncaught_exceptions_reported(
    report_bug: Callable[[BaseException], object], log: Callable[..., None]
) -> Iterator[None]:
    """Report what is raised in the running loop's tasks and callbacks, threads and finalizers."""
    loop = asyncio.get_running_loop()

    def report(error: BaseException | None) -> None:
        # Only the loop may use the recorder, and a finalizer can interrupt even the loop's thread.
        if error is not None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(record, error)

    def record(error: BaseException) -> None:
        try:
            report_bug(error)
        except Exception:  # Raising here would report this failure in turn, without end.
            log("error", "internal_error", message=type(error).__name__)

    def on_loop_error(_loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        # The loop's own I/O can fail through no bug of ours, as when descriptors run out.
        if error is None or (isinstance(error, OSError) and _OUR_CODE.isdisjoint(context)):
            log("warning", "loop_error", message=context["message"], why=str(error))
        else:
            report(error)

    loop.set_exception_handler(on_loop_error)
    earlier_hooks = threading.excepthook, sys.unraisablehook
    threading.excepthook = lambda uncaught: report(uncaught.exc_value)
    sys.unraisablehook = lambda uncaught: report(uncaught.exc_value)
    try:
        yield
    finally:
        threading.excepthook, sys.unraisablehook = earlier_hooks

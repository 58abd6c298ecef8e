"""Makes a Python model's `execute` run under pdb."""

import functools
import inspect
import os
import pdb
import sys
import traceback
from bdb import BdbQuit
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NoReturn


def debug_execute(model_class: Any) -> None:
    """Patch `execute` to stop in pdb at its first line, and where an uncaught exception arose."""
    execute = model_class.execute
    code = inspect.unwrap(execute).__code__

    @functools.wraps(execute)
    def blocking(*arguments: Any) -> Any:
        with _debugging(code):
            return execute(*arguments)

    @functools.wraps(execute)
    async def awaiting(*arguments: Any) -> Any:
        with _debugging(code):
            return await execute(*arguments)

    model_class.execute = awaiting if inspect.iscoroutinefunction(execute) else blocking


@contextmanager
def _debugging(code: CodeType) -> Iterator[None]:
    # Skipping our modules keeps `step` out of the worker, and ends stepping where `execute` does.
    debugger = pdb.Pdb(skip=["clearspan*", "contextlib"], nosigint=True)

    def wait_for_execute(frame: FrameType, _event: str, _argument: Any) -> Any:
        if frame.f_code is not code:
            return None
        debugger.set_trace(frame)
        return debugger.trace_dispatch

    sys.settrace(wait_for_execute)
    try:
        yield
    except BdbQuit:
        exit_process(0)  # The user has quit pdb. SystemExit would end only this thread.
    except Exception as error:
        sys.settrace(None)
        print(f"`execute` raised {traceback.format_exception_only(error)[-1].strip()}")
        debugger.reset()
        debugger.interaction(None, error.__traceback__)
        raise
    finally:
        sys.settrace(None)


def exit_process(status: int) -> NoReturn:
    """End the process at once, from any thread, even if the model has left threads running."""
    sys.stdout.flush()
    os._exit(status)

"""The worker's event loop. It has a thread of its own, and starts when a model first needs it."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

from .threads import start_own_thread

_CLEAN_UP_SECS = 1


class LoopThread:
    """Runs the event loop on which an async `execute` and the other async hooks run."""

    def __init__(self, report_bug: Callable[[BaseException], None]) -> None:
        self._report_bug = report_bug
        self.running: asyncio.AbstractEventLoop | None = None
        self.thread_id = 0
        self.runs_execute = False
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_stopping = False

    def get(self) -> asyncio.AbstractEventLoop:
        """Return the loop, starting it if this is its first use."""
        with self._starting:
            if self.running is None:
                # A library may have set a policy whose loop, such as uvloop's, lacks our hooks.
                loop = self.running = asyncio.SelectorEventLoop()
                thread = start_own_thread("loop", lambda: self._run(loop), self._report_bug)
                self._thread, self.thread_id = thread, thread.ident or 0
            return self.running

    def stop(self, timeout_secs: float) -> None:
        """Have the loop's thread cancel its tasks and end. A worker process just exits instead."""
        if (loop := self.running) and self._thread:
            loop.call_soon_threadsafe(self._stop_from_inside, loop)
            self._thread.join(timeout_secs)

    def _stop_from_inside(self, loop: asyncio.AbstractEventLoop) -> None:
        self._is_stopping = True
        loop.stop()

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        asyncio.set_event_loop(loop)
        while not self._is_stopping:
            # asyncio lets these escape from a task. The ledger has the failure.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()
        close_loop(loop)


def close_loop(loop: asyncio.AbstractEventLoop) -> None:
    """Cancel the tasks of a loop that is not running, let them clean up, and close it."""
    if tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks, timeout=_CLEAN_UP_SECS))
    loop.run_until_complete(loop.shutdown_default_executor())
    loop.close()

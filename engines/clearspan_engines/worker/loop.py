"""The worker's event loop. It has a thread of its own, and starts when a model first needs it."""

import asyncio
import threading
from collections.abc import Callable

from .threads import start_own_thread


class LoopThread:
    """Runs the event loop on which an async `execute` and the other async hooks run."""

    def __init__(self, report_bug: Callable[[BaseException], None]) -> None:
        self._report_bug = report_bug
        self.running: asyncio.AbstractEventLoop | None = None
        self.thread_id = 0
        self.runs_execute = False
        self._starting = threading.Lock()

    def get(self) -> asyncio.AbstractEventLoop:
        """Return the loop, starting it if this is its first use."""
        with self._starting:
            if self.running is None:
                # A library may have set a policy whose loop, such as uvloop's, lacks our hooks.
                loop = self.running = asyncio.SelectorEventLoop()
                thread = start_own_thread("loop", lambda: _run(loop), self._report_bug)
                self.thread_id = thread.ident or 0
            return self.running


def _run(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    while True:
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):
            continue  # asyncio lets these escape from a task. The ledger has the failure.

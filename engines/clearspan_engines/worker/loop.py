"""The worker's event loop. It has a thread of its own, and starts when a model first needs it."""

import asyncio
import threading
from collections.abc import Callable

from .threads import start_own_thread


class LoopThread:
    def __init__(self, report_bug: Callable[[BaseException], None]) -> None:
        self._report_bug = report_bug
        self.running: asyncio.AbstractEventLoop | None = None
        self.thread_id = 0
        self.runs_execute = False
        self._starting = threading.Lock()

    def get(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self.running is None:
                # Not the policy's loop, which a library may have swapped for one without our hooks.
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
            continue  # asyncio lets these out of a task; the ledger has the failure

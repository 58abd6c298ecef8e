"""The gateway's helper processes, which are started on demand and stopped when idle."""

import asyncio
import atexit
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

from clearspan_engines.findings.catalogue.requests import OVERLOADED
from clearspan_engines.findings.finding import Fault

from .outcomes import unwrap
from .pickling import send

T = TypeVar("T")

_IDLE_SECS = 30.0
_ATTEMPTS = 2


class _Helper:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.process = subprocess.Popen(
                # -P keeps the working directory's modules from hiding ours.
                [sys.executable, "-P", "-m", f"{__package__}.helper_main"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # Its text would break the JSON log.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # After a Ctrl-C, it still serves the open requests.
            )
            self._channel = ours.makefile("rwb")
        self.idle_since = 0.0

    def call(self, work: Callable[[], Any]) -> tuple[Any, str]:
        """Return the work's result or finding, and the traceback of any unexpected exception."""
        send(work, self._channel)
        reply: tuple[Any, str] = pickle.load(self._channel)
        return reply

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        with suppress(OSError):
            self._channel.close()


class HelperPool:
    """Lends a process to each thread that calls it, so no call ever waits for another."""

    def __init__(self) -> None:
        self._idle: list[_Helper] = []  # The one that has been idle longest comes first.
        self._lock = threading.Lock()
        self._timer: asyncio.TimerHandle | None = None
        atexit.register(self._retire, idle_secs=0)

    def call(self, work: Callable[[], T]) -> T:
        """Block until a helper has done the work. If the helper dies, another one tries."""
        for _ in range(_ATTEMPTS):
            helper = self._borrow()
            try:
                result, traceback = helper.call(work)
            except (OSError, EOFError, pickle.UnpicklingError):
                helper.stop()
                continue
            except BaseException:
                helper.stop()
                raise
            helper.idle_since = monotonic()
            with self._lock:
                self._idle.append(helper)
            if traceback:
                raise RuntimeError(f"a helper process failed: {traceback}")
            value: T = unwrap(result)
            return value
        raise _unavailable(f"ended with status {helper.process.returncode}")

    def retire_idle_later(self) -> None:
        """Start the timer that stops idle helpers. Call this on the event loop after each job."""
        if self._idle and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_IDLE_SECS / 4, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._retire(_IDLE_SECS)
        self.retire_idle_later()

    def _retire(self, idle_secs: float) -> None:
        with self._lock:
            while self._idle and monotonic() - self._idle[0].idle_since >= idle_secs:
                self._idle.pop(0).stop()

    def _borrow(self) -> _Helper:
        with self._lock:
            while self._idle:
                helper = self._idle.pop()
                if helper.process.poll() is None:
                    return helper
                helper.stop()
        try:
            return _Helper()
        except OSError as error:
            raise _unavailable(f"cannot start ({error.strerror})") from None


def _unavailable(problem: str) -> Fault:
    return Fault(
        OVERLOADED(
            f"the helper process for large requests, responses and queries {problem}",
            "check the server's free memory; binary tensors need far less than JSON",
        )
    )

"""Makes a worker that the template forked into the gateway's own child.

Linux gives an orphan to its nearest ancestor that is a *subreaper*. The gateway is one for the few
milliseconds of each fork, and the template orphans the worker in that time. So the gateway reads
the worker's exit status itself, as for a process that it spawned, whatever becomes of the template.
"""

import ctypes
import os
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


class ForkedProcess:
    """An adopted worker, which waits for `hand_over`. It is reaped as a `Popen` is."""

    def __init__(self, pid: int, greeting: socket.socket) -> None:
        """Raise ChildProcessError if the process is not our child."""
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        self.pid = pid
        self.returncode: int | None = None
        self._greeting = greeting

    def hand_over(self, output: int, descriptors: Sequence[int]) -> None:
        """Give the worker its output pipe and its channels, so that it starts. Raises OSError."""
        # If it has been killed meanwhile, that is reported as any other death is.
        with self._greeting, suppress(ConnectionError):
            socket.send_fds(self._greeting, [b"\0"], [output, *descriptors])

    def poll(self) -> int | None:
        """Reap the process if it has ended, and return its status, negative for a signal."""
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # SIGCHLD is ignored, so the kernel has reaped it.
                pid, status = self.pid, 0
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    def discard(self) -> None:
        """End a worker that is not wanted after all."""
        self._greeting.close()
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)
        reap_later(self.pid)


@contextmanager
def adopting_orphans() -> Iterator[None]:
    """Be a subreaper within the block. Raises OSError if the kernel refuses.

    A model's background process that is orphaned in the same moment is adopted too. It is reaped
    when it ends, as init would have done.
    """
    before = _children()
    _set_subreaper(True)
    try:
        yield
    finally:
        _set_subreaper(False)
        for pid in _children() - before:
            # A process that the gateway started is in the gateway's session, or leads its own.
            with suppress(OSError):
                if os.getsid(pid) not in (pid, os.getsid(0)):
                    reap_later(pid)


def reap_later(pid: int) -> None:
    """Reap a child whenever it ends."""

    def wait() -> None:
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)

    with suppress(RuntimeError):  # No more threads can be started, and a zombie does little harm.
        threading.Thread(target=wait, name=f"clearspan-wait-{pid}", daemon=True).start()


def _set_subreaper(is_on: bool) -> None:
    arguments = map(ctypes.c_ulong, (is_on, 0, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, *arguments):
        raise OSError(ctypes.get_errno(), "the kernel does not let the gateway adopt processes")


def _children() -> set[int]:
    """List the main thread's children, which include every adopted process."""
    try:
        return set(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()))
    except OSError:  # The kernel may have been built without this file.
        return set()

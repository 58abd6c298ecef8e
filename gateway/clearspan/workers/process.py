"""One worker process: how it is started, spoken to, killed and reaped.

A worker is a fork of the template or, failing that, a new interpreter. Either way it is the
gateway's child. Beside the channels of `connection.py`, it has these:

- The output pipe is its stdout and stderr, and the dump pipe takes faulthandler's stacks.
- The lifeline is a pipe that is never written to. It closes if the gateway dies, and the kernel
  then kills the worker.

The worker leads a process group, so `kill` also ends its children. One task, `_connect_and_reap`,
follows the process from start to end. It reads what is left in the socket and the pipes before it
reports the exit, so the observer has the last responses and the stacks by then.
"""

import asyncio
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Protocol

from ..tasks import report_exception, reporting_exceptions, start_task
from .adoption import ForkedProcess
from .connection import FrameObserver, WorkerConnection
from .environment import Interpreter
from .launcher import launch

_MAX_LINE_BYTES = 64 << 10
# A process that is stuck in a driver does not die of SIGKILL. It is given up after this long.
_DYING_SECS = 30.0


class ProcessObserver(FrameObserver, Protocol):
    """Hears all that comes from a worker process. `Worker` implements it."""

    def on_output(self, text: str) -> None:
        """Take whole lines that native code wrote to stdout or stderr."""

    def on_dump(self, text: str) -> None:
        """Take the next piece of faulthandler's stacks."""

    def on_exit(self, status: int) -> None:
        """Note the exit status, which is negative for a signal. No other call follows."""


class WorkerProcess(WorkerConnection):
    """Starts, kills and reaps one worker process."""

    def __init__(self, observer: ProcessObserver) -> None:
        super().__init__(observer)
        self._observer = observer
        self._pipes: dict[int, Callable[[bytes], None]] = {}
        self._partial_line = b""
        # This is set when the process has died, or has outlived SIGKILL by _DYING_SECS.
        self._is_gone = asyncio.Event()
        self._child: subprocess.Popen[bytes] | ForkedProcess | None = None
        self._give_up: asyncio.TimerHandle | None = None

    async def start(self, interpreter: Interpreter) -> None:
        """Start the process, and connect its sockets. Raises OSError.

        The `theirs` stack closes our copies of the worker's ends. The `ours` stack closes our own
        ends, but only if the start fails.
        """
        forked = await interpreter.template.fork() if interpreter.template else None
        with ExitStack() as theirs, ExitStack() as ours:
            if forked:
                ours.callback(forked.discard)

            def pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
                ends = os.pipe()
                reader.callback(os.close, ends[0])
                writer.callback(os.close, ends[1])
                return ends

            channels = self._open_channels(ours, theirs)
            (output, their_output), (dump, their_dump) = pipe(ours, theirs), pipe(ours, theirs)
            their_lifeline, self._lifeline = pipe(theirs, ours)
            passed = (*channels, their_dump, their_lifeline)
            if forked:
                forked.hand_over(their_output, passed)
            self._child = forked or launch(
                interpreter.python, interpreter.variables, "spawn", their_output, passed
            )
            ours.pop_all()
        self.pid = self._child.pid
        self._pipes = {output: self._on_output, dump: self._on_dump}
        for descriptor in self._pipes:
            os.set_blocking(descriptor, False)
            self._loop.add_reader(descriptor, self._read_pipe, descriptor)
        self._reaper = start_task(self._connect_and_reap())
        while len(self._transports) < 2 and not self._reaper.done():
            await asyncio.sleep(0)

    def kill(self) -> None:
        """Send SIGKILL to the worker and its children."""
        # Until it is reaped, its id cannot have passed to another process.
        if self._child is not None and self._child.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            if self._give_up is None and not self._is_gone.is_set():
                self._give_up = self._loop.call_later(_DYING_SECS, self._is_gone.set)

    async def _connect_and_reap(self) -> None:
        """Connect, wait for the death, and clean up. The observer hears of it whatever fails."""
        try:
            await self._connect()
        except Exception as error:
            report_exception(error)
            self.kill()
        with reporting_exceptions():
            await self._wait_for_death()
        self.kill()  # Its children may live on, and hold the socket open.
        status = self._child.poll() if self._child else 0
        with suppress(TimeoutError):
            await asyncio.wait_for(self.socket_closed.wait(), 0.5)
        with reporting_exceptions():
            self._close()
        self.exited.set()
        self._observer.on_exit(-signal.SIGKILL if status is None else status)

    async def _wait_for_death(self) -> None:
        """Wait without reaping, so that the process id stays ours until its group is killed."""

        def has_died(flags: int) -> bool:
            try:
                return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT | flags) is not None
            except ChildProcessError:  # SIGCHLD is ignored, so the kernel has reaped it.
                return True

        def wait() -> None:
            has_died(0)
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._is_gone.set)

        try:
            threading.Thread(target=wait, name=f"clearspan-wait-{self.pid}", daemon=True).start()
        except RuntimeError:  # No more threads can be started, so this polls.
            while not (self._is_gone.is_set() or has_died(os.WNOHANG)):
                await asyncio.sleep(0.1)
            self._is_gone.set()
        await self._is_gone.wait()

    def _close(self) -> None:
        if self._give_up is not None:
            self._give_up.cancel()
        for descriptor in self._pipes:
            with reporting_exceptions():
                for _ in range(32):
                    if not self._read_pipe(descriptor):
                        break
            self._loop.remove_reader(descriptor)
            os.close(descriptor)
        os.close(self._lifeline)
        self._close_channels()
        self._on_output(b"\n")

    def _read_pipe(self, descriptor: int) -> bool:
        """Read from a pipe once, and say whether there was anything."""
        try:
            data = os.read(descriptor, 1 << 16)
        except BlockingIOError:
            return False
        if data:
            self._pipes[descriptor](data)
        else:
            self._loop.remove_reader(descriptor)
        return bool(data)

    def _on_output(self, data: bytes) -> None:
        lines, _, self._partial_line = (self._partial_line + data).rpartition(b"\n")
        if len(self._partial_line) > _MAX_LINE_BYTES:
            lines, self._partial_line = lines + self._partial_line, b""
        if lines.strip():
            self._observer.on_output(lines.decode(errors="replace"))

    def _on_dump(self, data: bytes) -> None:
        self._observer.on_dump(data.decode(errors="replace"))

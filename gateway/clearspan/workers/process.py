"""One worker process: how it is started, spoken to, killed and reaped.

The worker inherits these channels:

- The work socket carries frames to its main thread, which reads them between batches.
- The side socket carries what it must see even during `execute`, such as a cancellation. All its
  frames to the gateway come back on this socket.
- A shared-memory file holds large tensors, and the id of the batch that it has begun.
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
import socket
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Protocol, cast

import msgspec

import clearspan_engines
from clearspan_engines.protocol import shared_memory
from clearspan_engines.protocol.frames import Frame, WorkerFrame
from clearspan_engines.protocol.packets import Unpacker
from clearspan_engines.protocol.shared_memory import SharedMemory

from ..settings import secret_variables
from ..tasks import report_exception, reporting_exceptions, start_task
from .environment import Interpreter
from .frame_sender import FrameSender

_LAUNCHER = Path(clearspan_engines.__file__).parent / "worker" / "launch.py"
_MAX_LINE_BYTES = 64 << 10
_WORK_SOCKET, _SIDE_SOCKET = range(2)
# A process that is stuck in a driver does not die of SIGKILL. It is given up after this long.
_DYING_SECS = 30.0


class ProcessObserver(Protocol):
    """Hears all that comes from a worker process. `Worker` implements it."""

    def on_frames(self, frames: list[WorkerFrame]) -> None:
        """Take the frames that have arrived, in order."""

    def on_output(self, text: str) -> None:
        """Take whole lines that native code wrote to stdout or stderr."""

    def on_dump(self, text: str) -> None:
        """Take the next piece of faulthandler's stacks."""

    def on_garbled(self, problem: str) -> None:
        """Kill the worker, because nothing more can be read from it."""

    def on_exit(self, status: int) -> None:
        """Note the exit status, which is negative for a signal. No other call follows."""


class WorkerProcess(asyncio.Protocol):
    """The operating system's side of a worker. It is also the side socket's asyncio protocol."""

    def __init__(self, observer: ProcessObserver) -> None:
        self._observer = observer
        self._loop = asyncio.get_running_loop()
        self._transports: list[asyncio.Transport] = []
        self._pipes: dict[int, Callable[[bytes], None]] = {}
        self._partial_line = b""
        self._socket_closed = asyncio.Event()
        # This is set when the process has died, or has outlived SIGKILL by _DYING_SECS.
        self._is_gone = asyncio.Event()
        self._popen: subprocess.Popen[bytes] | None = None
        self._give_up: asyncio.TimerHandle | None = None
        self.exited = asyncio.Event()
        self.pid = 0

    async def start(self, interpreter: Interpreter) -> None:
        """Start the process, and connect its sockets. Raises OSError.

        The `theirs` stack closes our copies of the worker's ends. The `ours` stack closes our own
        ends, but only if the start fails.
        """
        with ExitStack() as theirs, ExitStack() as ours:

            def pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
                ends = os.pipe()
                reader.callback(os.close, ends[0])
                writer.callback(os.close, ends[1])
                return ends

            def socket_pair() -> tuple[socket.socket, socket.socket]:
                near, far = socket.socketpair()
                return ours.enter_context(near), theirs.enter_context(far)

            (work, their_work), (side, their_side) = socket_pair(), socket_pair()
            memory_fd = shared_memory.create_file()
            theirs.callback(os.close, memory_fd)
            self.memory = SharedMemory(memory_fd, is_worker=False)
            self.sender = FrameSender(self.memory)
            ours.callback(self.memory.close)
            self._unpacker = Unpacker(WorkerFrame, self.memory.open_block)
            (output, their_output), (dump, their_dump) = pipe(ours, theirs), pipe(ours, theirs)
            their_lifeline, self._lifeline = pipe(theirs, ours)
            their_sockets = their_work.fileno(), their_side.fileno()
            passed = (*their_sockets, memory_fd, their_dump, their_lifeline)
            secret = secret_variables()
            inherited = {name: value for name, value in os.environ.items() if name not in secret}
            self._popen = subprocess.Popen(
                [interpreter.python, _LAUNCHER, *map(str, passed), *msgspec.__path__],
                stdin=subprocess.DEVNULL,
                stdout=their_output,
                stderr=their_output,
                pass_fds=passed,
                env=inherited | interpreter.variables,
                start_new_session=True,
            )
            ours.pop_all()
        self.pid = self._popen.pid
        self._pipes = {output: self._on_output, dump: self._on_dump}
        for descriptor in self._pipes:
            os.set_blocking(descriptor, False)
            self._loop.add_reader(descriptor, self._read_pipe, descriptor)
        self._reaper = start_task(self._connect_and_reap(work, side))
        while len(self._transports) < 2 and not self._reaper.done():
            await asyncio.sleep(0)

    def send(self, frames: Sequence[Frame]) -> None:
        """Send frames on the work socket. Raises ENCODING_ERRORS."""
        self._write(_WORK_SOCKET, frames)

    def send_aside(self, frame: Frame) -> None:
        """Send a frame that must arrive even while `execute` runs. Raises ENCODING_ERRORS."""
        self._write(_SIDE_SOCKET, (frame,))

    def kill(self) -> None:
        """Send SIGKILL to the worker and its children."""
        # Until it is reaped, its id cannot have passed to another process.
        if self._popen is not None and self._popen.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            if self._give_up is None and not self._is_gone.is_set():
                self._give_up = self._loop.call_later(_DYING_SECS, self._is_gone.set)

    def data_received(self, data: bytes) -> None:
        try:
            frames = self._unpacker.feed(data)
        except msgspec.MsgspecError as error:
            self._transports[_SIDE_SOCKET].abort()
            self._observer.on_garbled(str(error))
        else:
            self._observer.on_frames(frames)

    def connection_lost(self, exc: Exception | None) -> None:
        self._socket_closed.set()
        self._loop.call_later(1, self.kill)  # A worker that cannot be reached must not live on.

    def _write(self, index: int, frames: Sequence[Frame]) -> None:
        if index < len(self._transports):
            self.sender.send(self._transports[index], frames)

    async def _connect_and_reap(self, work: socket.socket, side: socket.socket) -> None:
        """Connect, wait for the death, and clean up. The observer hears of it whatever fails."""
        try:
            for sock, protocol in ((work, asyncio.Protocol()), (side, self)):
                factory = cast(Any, lambda protocol=protocol: protocol)
                transport, _ = await self._loop.create_unix_connection(factory, sock=sock)
                self._transports.append(transport)
        except Exception as error:
            report_exception(error)
            self.kill()
            for sock in (work, side)[len(self._transports) :]:
                sock.close()
        with reporting_exceptions():
            await self._wait_for_death()
        self.kill()  # Its children may live on, and hold the socket open.
        status = self._popen.poll() if self._popen else 0
        with suppress(TimeoutError):
            await asyncio.wait_for(self._socket_closed.wait(), 0.5)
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
        for transport in self._transports:
            transport.abort()
        for descriptor in self._pipes:
            with reporting_exceptions():
                for _ in range(32):
                    if not self._read_pipe(descriptor):
                        break
            self._loop.remove_reader(descriptor)
            os.close(descriptor)
        os.close(self._lifeline)
        self.sender.close()
        self.memory.close()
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

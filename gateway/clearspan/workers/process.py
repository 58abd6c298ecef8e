"""One worker process: its sockets, its pipes and its death."""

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
# A process that is stuck in a driver does not die of SIGKILL. It is given up after this long.
_DYING_SECS = 30.0


class ProcessObserver(Protocol):
    def on_frames(self, frames: list[WorkerFrame]) -> None: ...
    def on_output(self, text: str) -> None:
        """Lines that native code wrote to stdout or stderr."""

    def on_dump(self, text: str) -> None:
        """Stacks from faulthandler, in pieces."""

    def on_garbled(self, problem: str) -> None:
        """Nothing more can be read from the worker, so it must be killed."""

    def on_exit(self, status: int) -> None:
        """Comes last, after all that the worker said."""


class WorkerProcess(asyncio.Protocol):
    def __init__(self, observer: ProcessObserver) -> None:
        self._observer = observer
        self._loop = asyncio.get_running_loop()
        self._transports: list[asyncio.Transport] = []
        self._pipes: dict[int, Callable[[bytes], None]] = {}
        self._partial_line = b""
        self._socket_closed = asyncio.Event()
        # This is set when the process has died, or has outlived SIGKILL by _DYING_SECS.
        self._is_over = asyncio.Event()
        self._popen: subprocess.Popen[bytes] | None = None
        self._give_up: asyncio.TimerHandle | None = None
        self.exited = asyncio.Event()
        self.pid = 0

    async def start(self, interpreter: Interpreter) -> None:
        """Raises OSError."""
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
            passed = (
                their_work.fileno(),
                their_side.fileno(),
                memory_fd,
                their_dump,
                their_lifeline,
            )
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
        self._write(0, frames)

    def send_aside(self, frame: Frame) -> None:
        """For what the worker must get while `execute` is running. Raises ENCODING_ERRORS."""
        self._write(1, (frame,))

    def kill(self) -> None:
        # Until it is reaped, its id cannot have passed to another process.
        if self._popen is not None and self._popen.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            if not self._is_over.is_set():
                self._give_up = self._give_up or self._loop.call_later(
                    _DYING_SECS, self._is_over.set
                )

    def data_received(self, data: bytes) -> None:
        try:
            frames = self._unpacker.feed(data)
        except msgspec.MsgspecError as error:
            self._transports[1].abort()
            self._observer.on_garbled(str(error))
        else:
            self._observer.on_frames(frames)

    def connection_lost(self, exc: Exception | None) -> None:
        self._socket_closed.set()
        self._loop.call_later(1, self.kill)  # it is dying, or it can no longer be reached

    def _write(self, index: int, frames: Sequence[Frame]) -> None:
        if index < len(self._transports):
            self.sender.send(self._transports[index], frames)

    async def _connect_and_reap(self, work: socket.socket, side: socket.socket) -> None:
        """Whichever step fails, the worker is ended and the observer hears of that."""
        try:
            for sock, protocol in ((work, asyncio.Protocol()), (side, self)):
                factory = cast(Any, lambda protocol=protocol: protocol)
                self._transports.append(
                    (await self._loop.create_unix_connection(factory, sock=sock))[0]
                )
        except Exception as error:
            report_exception(error)
            self.kill()
            for sock in (work, side)[len(self._transports) :]:
                sock.close()
        with reporting_exceptions():
            await self._wait_for_death()
        self.kill()  # its children, which may also hold the socket open
        status = self._popen.poll() if self._popen else 0
        with suppress(TimeoutError):
            await asyncio.wait_for(self._socket_closed.wait(), 0.5)
        with reporting_exceptions():
            self._close()
        self.exited.set()
        self._observer.on_exit(-signal.SIGKILL if status is None else status)

    async def _wait_for_death(self) -> None:
        """It is not reaped here, so that its id stays ours until its group has been killed."""

        def has_died(flags: int) -> bool:
            try:
                return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT | flags) is not None
            except ChildProcessError:  # SIGCHLD is ignored, so the kernel has reaped it.
                return True

        def wait() -> None:
            has_died(0)
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._is_over.set)

        try:
            threading.Thread(target=wait, name=f"clearspan-wait-{self.pid}", daemon=True).start()
        except RuntimeError:  # at the limit on threads
            while not (self._is_over.is_set() or has_died(os.WNOHANG)):
                await asyncio.sleep(0.1)
            self._is_over.set()
        await self._is_over.wait()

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

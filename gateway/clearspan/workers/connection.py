"""The gateway's end of one instance's channels, whether that instance is a process or a thread.

- The work socket carries frames to the thread that runs its batches, which reads between them.
- The side socket carries what it must see even during `execute`, such as a cancellation. All its
  frames to the gateway come back on this socket.
- The loan socket passes the descriptors of large inputs that stay in a front end's memory.
- A shared-memory file holds large tensors, and the id of the batch that it has begun.
"""

import asyncio
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Protocol, cast

import msgspec

from clearspan_engines.protocol import shared_memory
from clearspan_engines.protocol.frames import Frame, WorkerFrame
from clearspan_engines.protocol.input_loans import InputLender
from clearspan_engines.protocol.packets import Unpacker
from clearspan_engines.protocol.shared_memory import SharedMemory

from .environment import Interpreter
from .frame_sender import FrameSender

_WORK_SOCKET, _SIDE_SOCKET = range(2)


class FrameObserver(Protocol):
    """Hears what comes from an instance's side socket."""

    def on_frames(self, frames: list[WorkerFrame]) -> None:
        """Take the frames that have arrived, in order."""

    def on_garbled(self, problem: str) -> None:
        """Kill the worker, because it sent bytes that are not a valid frame."""


class WorkerConnection(asyncio.Protocol):
    """Sends frames to one instance, and receives its frames as the side socket's asyncio protocol.

    A subclass starts and ends the instance. `pid` is 0 until the instance has started, and `exited`
    is set once it is gone.
    """

    def __init__(self, observer: FrameObserver) -> None:
        self.pid = 0
        self.exited = asyncio.Event()
        self.socket_closed = asyncio.Event()
        self._frame_observer = observer
        self._loop = asyncio.get_running_loop()
        self._sockets: list[socket.socket] = []
        self._transports: list[asyncio.Transport] = []

    async def start(self, interpreter: Interpreter) -> None:
        """Start the instance, and connect to it. Raises OSError."""
        raise NotImplementedError

    def kill(self) -> None:
        """End the instance at once, without letting it run `finalize`."""
        raise NotImplementedError

    def send(self, frames: Sequence[Frame]) -> None:
        """Send frames on the work socket. Raises ENCODING_ERRORS."""
        self._write(_WORK_SOCKET, frames)

    def send_aside(self, frame: Frame) -> None:
        """Send a frame that must arrive even while `execute` runs. Raises ENCODING_ERRORS."""
        self._write(_SIDE_SOCKET, (frame,))

    def send_descriptors(self, message: bytes, descriptors: Sequence[int]) -> None:
        """Pass descriptors on the work socket, which must carry nothing else. Raises OSError."""
        if not self._transports or self._transports[_WORK_SOCKET].is_closing():
            raise BrokenPipeError("the process has ended")
        work = self._transports[_WORK_SOCKET].get_extra_info("socket")
        with socket.socket(fileno=os.dup(work.fileno())) as duplicate:
            socket.send_fds(duplicate, [message], descriptors)

    def data_received(self, data: bytes) -> None:
        try:
            frames = self._unpacker.feed(data)
        except msgspec.MsgspecError as error:
            self._transports[_SIDE_SOCKET].abort()
            self._frame_observer.on_garbled(str(error))
        else:
            self._frame_observer.on_frames(frames)

    def connection_lost(self, exc: Exception | None) -> None:
        self.socket_closed.set()
        self._loop.call_later(1, self.kill)  # A worker that cannot be reached must not live on.

    def _write(self, index: int, frames: Sequence[Frame]) -> None:
        if index < len(self._transports):
            self.sender.send(self._transports[index], frames)

    def _open_channels(self, ours: ExitStack, theirs: ExitStack) -> list[int]:
        """Make the sockets and the memory file, and return the instance's descriptors for them.

        `ours` closes the gateway's ends, and `theirs` closes the descriptors that are returned.
        """
        passed = []
        for _ in (_WORK_SOCKET, _SIDE_SOCKET):
            near, far = socket.socketpair()
            self._sockets.append(ours.enter_context(near))
            passed.append(theirs.enter_context(far).fileno())
        loans, their_loans = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.enter_context(loans)
        passed.append(theirs.enter_context(their_loans).fileno())
        memory_fd = shared_memory.create_file()
        theirs.callback(os.close, memory_fd)
        self.memory = SharedMemory(memory_fd, is_worker=False)
        self.sender = FrameSender(self.memory)
        self.lender = InputLender(loans, self.memory, self.sender.outbound, self.sender.take_back)
        self._unpacker = Unpacker(WorkerFrame, self.memory.open_block)
        ours.callback(self._close_channels)
        return [*passed, memory_fd]

    async def _connect(self) -> None:
        for sock, protocol in zip(self._sockets, (asyncio.Protocol(), self), strict=True):
            factory = cast(Any, lambda protocol=protocol: protocol)
            transport, _ = await self._loop.create_unix_connection(factory, sock=sock)
            self._transports.append(transport)

    def _close_channels(self) -> None:
        for transport in self._transports:
            transport.abort()
        while len(self._sockets) > len(self._transports):  # These were never connected.
            self._sockets.pop().close()
        self.lender.close()
        self.sender.close()
        self.memory.close()

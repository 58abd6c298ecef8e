"""The worker's end of its sockets and shared memory."""

import os
import select
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ..protocol.frames import Frame, SideFrame, WorkFrame
from ..protocol.input_loans import InputBorrower
from ..protocol.packets import ENCODING_ERRORS, Unpacker, pack
from ..protocol.shared_memory import MIN_BLOCK_BYTES, SharedMemory
from ..protocol.tensors import Array, to_bytes


class Link:
    """Carries frames to and from the gateway. Any thread may send, and the order is kept.

    `post` only queues a frame, which then leaves with the next `send` or `flush`.
    """

    def __init__(self, work_fd: int, side_fd: int, loan_fd: int, memory_fd: int) -> None:
        self.memory = SharedMemory(memory_fd, is_worker=True)
        self._memory_fd = memory_fd
        self._work = socket.socket(fileno=work_fd)
        self._side = socket.socket(fileno=side_fd)
        self._borrower = InputBorrower(socket.socket(fileno=loan_fd), self.memory)
        self._open(self._side.sendall)

    def _open(self, write: Callable[[bytes], object]) -> None:
        """Set up sending. An embedded worker's link has no sockets, and calls only this."""
        self._write = write
        self._outbox: deque[Frame] = deque()
        self._lock = threading.RLock()
        self._writing = False
        self.post: Callable[[Frame], None] = self._outbox.append
        # This gives the frames to send in place of one that cannot be encoded.
        self.substitutes: Callable[[Frame, Exception], list[Frame]] = lambda *_: []

    def send(self, frame: Frame) -> None:
        self._outbox.append(frame)
        self.flush()

    def on_next_post(self, notify: Callable[[], None]) -> None:
        """Call `notify` when a frame is next posted, which may be in any thread or finalizer."""

        def post_and_notify(frame: Frame) -> None:
            self.post = self._outbox.append
            self.post(frame)
            notify()

        self.post = post_and_notify

    def flush(self) -> None:
        outbox = self._outbox
        with self._lock:
            # A finalizer or a signal handler may print in the middle of a write. The loop below
            # picks its frame up.
            if self._writing:
                return
            self._writing = True
            try:
                while outbox:
                    frames = [outbox.popleft()]
                    while outbox:
                        frames.append(outbox.popleft())
                    try:
                        self._write(pack(frames))
                    except ENCODING_ERRORS:
                        self._send_singly(frames)
            finally:
                self._writing = False

    def hang_up(self) -> None:
        """End the link, and wake the side thread. The sockets close when they are collected."""
        os.close(self._memory_fd)
        for each in (self._work, self._side):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def copy_out(self, array: Array, datatype: str) -> Any:
        """Copy an array for a frame. The frame must then be sent, or its block is never freed."""
        if datatype == "BYTES" or not array.dtype.isnative:
            return to_bytes(array, datatype)
        return (array.nbytes >= MIN_BLOCK_BYTES and self.memory.share(array)) or array.tobytes()

    def work_frames(self) -> Iterator[WorkFrame]:
        """Yield the work socket's frames. Raises BorrowError."""
        return _read(self._work.recv, Unpacker(WorkFrame, self._borrower.open_block))

    def side_frames(self, on_wake: Callable[[], None]) -> Iterator[SideFrame]:
        """Yield the side socket's frames. `on_wake` runs before a read can release the GIL."""
        # A thread that waits in `recv` is also woken whenever the gateway reads from that socket.
        poller = select.poll()
        poller.register(self._side, select.POLLIN)

        def receive(size: int) -> bytes:
            poller.poll()
            on_wake()
            return self._side.recv(size)

        return _read(receive, Unpacker(SideFrame, self.memory.open_block))

    def _send_singly(self, frames: list[Frame]) -> None:
        for frame in frames:
            try:
                self._write(pack([frame]))
            except ENCODING_ERRORS as error:
                self._send_singly(self.substitutes(frame, error))


def _read(receive: Callable[[int], bytes], unpacker: Unpacker) -> Iterator[Any]:
    while data := receive(1 << 16):
        # Frames are popped so that nothing here holds the block of a finished request.
        frames = deque(unpacker.feed(data))
        while frames:
            yield frames.popleft()

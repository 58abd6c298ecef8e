"""Sends frames to a worker in order, without letting large tensors hold up the event loop.

A large tensor travels in a block of shared memory, and copying it there can take a good part of a
second. So the copy is made in slices, one for each turn of the loop. Whatever is sent meanwhile
waits in the same queue, which keeps a frame from arriving before its tensors or out of order.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from clearspan_engines.protocol.frames import Frame
from clearspan_engines.protocol.packets import pack
from clearspan_engines.protocol.shared_memory import MIN_BLOCK_BYTES, SharedMemory
from clearspan_engines.protocol.tensors import Tensor

# One turn of the loop copies at most this many bytes, so that other requests are not held up.
_SLICE_BYTES = 8 << 20


class FrameSender:
    """The gateway's sending side of one worker's sockets and shared memory."""

    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory
        self._backlog: deque[Callable[[], object]] = deque()
        # These are the bytes of the next packet's tensors. Past _SLICE_BYTES, copies are queued.
        self._copied_bytes = 0

    def send(self, transport: asyncio.Transport, frames: Sequence[Frame]) -> None:
        """Send the frames as one packet. If it raises one of ENCODING_ERRORS, none was sent."""
        packet, self._copied_bytes = pack(frames), 0
        if self._backlog:
            self._backlog.append(partial(_write, transport, packet))
        else:
            _write(transport, packet)

    def outbound(self, tensors: list[Tensor]) -> list[Tensor]:
        """Move large tensors to shared memory. Send the result, or pass it to `take_back`."""
        for tensor in tensors:
            if len(tensor.data) >= MIN_BLOCK_BYTES:
                return [self._in_shared_memory(tensor) for tensor in tensors]
        return tensors

    def take_back(self, tensors: Sequence[Tensor]) -> None:
        """Free the blocks of outbound tensors that will not be sent after all."""
        self._enqueue(partial(self._memory.take_back, tensors))

    def close(self) -> None:
        self._backlog.clear()

    def _in_shared_memory(self, tensor: Tensor) -> Tensor:
        size = len(tensor.data)
        if size < MIN_BLOCK_BYTES or (reserved := self._memory.reserve(size)) is None:
            return tensor
        (reference, block), source = reserved, np.frombuffer(tensor.data, np.uint8)
        self._copied_bytes += size
        if self._copied_bytes <= _SLICE_BYTES:
            np.copyto(block, source)
        else:
            for start in range(0, size, _SLICE_BYTES):
                part = slice(start, start + _SLICE_BYTES)
                self._enqueue(partial(np.copyto, block[part], source[part]))
        return Tensor(tensor.name, tensor.datatype, tensor.shape, reference)

    def _enqueue(self, action: Callable[[], object]) -> None:
        if not self._backlog:
            asyncio.get_running_loop().call_soon(self._run_next)
        self._backlog.append(action)

    def _run_next(self) -> None:
        if self._backlog:
            action = self._backlog.popleft()
            if self._backlog:
                asyncio.get_running_loop().call_soon(self._run_next)
            action()


def _write(transport: asyncio.Transport, packet: bytes) -> None:
    if not transport.is_closing():
        transport.write(packet)

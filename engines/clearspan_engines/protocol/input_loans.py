"""Lets a worker read a large input straight from the memory of the front end that received it.

With --frontends, copying that input into the worker's memory would take two fifths of the
scheduler's time for the request. So the scheduler *lends* the block instead:

1. The scheduler passes the descriptor of the front end's memory on the worker's loan socket, and
   puts a reference in the frame where the tensor's data would be.
2. The worker maps the block copy-on-write. A model may therefore write to its input, and captures,
   retries and other steps still see what the client sent.
3. When its last view of the block is collected, the worker clears the loan's flag in its own shared
   memory. The scheduler then drops its view, and the front end may reuse the block.
"""

import errno
import mmap
import os
import socket
import struct
from collections.abc import Callable, Sequence
from itertools import count

from msgspec.msgpack import Ext

from .shared_memory import (
    MIN_BLOCK_BYTES,
    MIN_LENT_BYTES,
    SharedMemory,
    locate,
    map_part,
    release_with,
)
from .tensors import Tensor

# This is the code of the msgpack extension that refers to a loan.
_LOAN_CODE = 2
# A reference holds the loan's serial number, the index of its flag, and the data's offset and size.
_REFERENCE = struct.Struct("<QQQQ")
_SERIAL = struct.Struct("<Q")
# A model that keeps its inputs must not fill the front ends' memory, which all models share.
_MAX_LENT_BYTES = 256 << 20


class BorrowError(Exception):
    """The worker could not map a lent input."""


class InputLender:
    """The gateway's side: prepares the inputs of one instance's requests for sending."""

    def __init__(
        self,
        sock: socket.socket,
        memory: SharedMemory,
        copy: Callable[[list[Tensor]], list[Tensor]],
        take_back_copies: Callable[[Sequence[Tensor]], None],
    ) -> None:
        """`copy` moves the large tensors that cannot be lent into the worker's shared memory."""
        sock.setblocking(False)
        self._socket, self._memory = sock, memory
        self._copy, self._take_back_copies = copy, take_back_copies
        self._serials = count()
        self._lent_by_flag: dict[int, memoryview] = {}

    def outbound(self, tensors: list[Tensor]) -> list[Tensor]:
        """Lend or copy the large tensors. Send the results in order, or call `take_back`."""
        for tensor in tensors:
            if len(tensor.data) >= MIN_BLOCK_BYTES:
                return [self._lend(each) or self._copy([each])[0] for each in tensors]
        return tensors

    def take_back(self, tensors: Sequence[Tensor]) -> None:
        """Free what outbound tensors hold, because they will not be sent after all."""
        copies = []
        for tensor in tensors:
            if isinstance(tensor.data, Ext) and tensor.data.code == _LOAN_CODE:
                self._lent_by_flag.pop(_REFERENCE.unpack(tensor.data.data)[1], None)
            else:
                copies.append(tensor)
        self._take_back_copies(copies)

    def forget_returned(self) -> None:
        """Let the front ends reuse the blocks that the worker has finished with."""
        for flag in [flag for flag in self._lent_by_flag if not self._memory.loan_flags[flag]]:
            del self._lent_by_flag[flag]

    def close(self) -> None:
        self._lent_by_flag.clear()
        self._socket.close()

    def _lend(self, tensor: Tensor) -> Tensor | None:
        """Return the tensor with a reference for its data, or None if it has to be copied."""
        size = len(tensor.data)
        place = locate(tensor.data) if size >= MIN_LENT_BYTES else None
        # A worker's output is copied to the next step, because lending it is no faster overall.
        if place is None or not place.is_from_frontend:
            return None
        if (flag := self._find_unused_flag(size)) is None:
            return None
        serial = next(self._serials)
        try:
            socket.send_fds(self._socket, [_SERIAL.pack(serial)], [place.descriptor])
        except OSError:  # The worker has gone, or too many descriptors are in transit.
            return None
        self._memory.loan_flags[flag], self._lent_by_flag[flag] = 1, tensor.data
        reference = Ext(_LOAN_CODE, _REFERENCE.pack(serial, flag, place.offset, size))
        return Tensor(tensor.name, tensor.datatype, tensor.shape, reference)

    def _find_unused_flag(self, size: int) -> int | None:
        """Find a flag for a loan of this size, unless the worker has borrowed too much already."""
        self.forget_returned()
        if size + sum(map(len, self._lent_by_flag.values())) > _MAX_LENT_BYTES:
            return None
        flags = range(len(self._memory.loan_flags))
        return next((flag for flag in flags if flag not in self._lent_by_flag), None)


class InputBorrower:
    """The worker's side: turns the references in its batches into writable views."""

    def __init__(self, sock: socket.socket, memory: SharedMemory) -> None:
        self._socket, self._memory = sock, memory

    def open_block(self, code: int, reference: memoryview) -> memoryview:
        """Decode a reference to a loan, or to a block of the worker's own. Raises BorrowError."""
        if code != _LOAN_CODE:
            return self._memory.open_block(code, reference)
        serial, flag, offset, size = _REFERENCE.unpack(bytes(reference))
        descriptor = self._receive_descriptor(serial)
        try:
            view = map_part(descriptor, offset, size, mmap.ACCESS_COPY)
        except OSError as error:  # A private mapping counts against limits such as `ulimit -d`.
            # Shared memory does not count, so the input is copied into the worker's own pool.
            if (reserved := self._memory.reserve(size)) is None:
                raise BorrowError(error.strerror) from error
            os.preadv(descriptor, [reserved[1].data], offset)
            self._memory.loan_flags[flag] = 0
            return self._memory.open_block(reserved[0].code, memoryview(reserved[0].data))
        finally:
            os.close(descriptor)
        release_with(view.obj, self._memory.loan_flags, flag)
        return view

    def _receive_descriptor(self, serial: int) -> int:
        """Return a loan's descriptor, and close those of earlier loans that were taken back."""
        while True:
            message, descriptors, _, _ = socket.recv_fds(self._socket, _SERIAL.size, 1)
            if not message:
                raise ConnectionResetError("the gateway has closed the loan socket")
            if not descriptors:  # The kernel drops a descriptor for which a process has no room.
                raise BorrowError(os.strerror(errno.EMFILE))
            if message == _SERIAL.pack(serial):
                return descriptors[0]
            os.close(descriptors[0])

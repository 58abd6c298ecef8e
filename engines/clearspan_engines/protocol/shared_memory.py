"""The memory that the gateway shares with one worker.

It is an anonymous file, so nothing is left in /dev/shm, and only the pages in use take memory.
It holds the number of the batch that the worker began last, the flags of `input_loans.py`, and a
pool of blocks for large tensors in each direction. The sender takes a block and sets its first
byte. The receiver clears that byte when its last view of the block is collected, so freeing needs
no message.
"""

import ctypes
import mmap
import os
import struct
import threading
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from msgspec import DecodeError
from msgspec.msgpack import Ext

from .tensors import Array, Tensor

# Below this, a copy through the socket is cheaper than a block.
MIN_BLOCK_BYTES = 128 << 10
# Below this, copying a block is cheaper than having a third process map it.
MIN_LENT_BYTES = 1 << 20
# Each lent input takes a file descriptor, so a worker may hold only this many at once.
_MAX_INPUT_LOANS = 32
# The pool reserves address space, and takes memory only for the pages in use. It is large because a
# tensor that does not fit must pass through the socket, where encoding it holds up the gateway's
# event loop.
POOL_BYTES = 2 << 30
# Freeing pages takes time too, so a large pool is given back over several calls.
_MAX_TRIM_BYTES = 128 << 20
_PAGE = mmap.ALLOCATIONGRANULARITY
_HEADER_BYTES = 64  # This keeps the data aligned for vector instructions.
_BLOCK = struct.Struct("<QQ")
_TOTAL_BYTES = _PAGE + 2 * POOL_BYTES
_MFD_CLOEXEC = 1


def create_file() -> int:
    """Return the descriptor of a new anonymous file. Raises OSError."""
    # A Python that was built against an old C library, as conda-forge's is, has no
    # `os.memfd_create`, although the library that it runs with has the function.
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "memfd_create"):
        raise OSError("the C library has no memfd_create; glibc 2.27 or later is needed")
    descriptor: int = libc.memfd_create(b"clearspan", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(descriptor, _TOTAL_BYTES)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def data_size(data: bytes | memoryview | Ext) -> int:
    """Return the size of a tensor's data, which may be a reference to a block."""
    return int(_BLOCK.unpack(data.data)[1]) if isinstance(data, Ext) else len(data)


class FilePlace(NamedTuple):
    """Where some bytes are in a file. The descriptor stays open for as long as they are in use."""

    descriptor: int
    offset: int
    is_from_frontend: bool


class _ReceivedBlock(np.ndarray[Any, Any]):
    place: FilePlace


def locate(data: bytes | memoryview) -> FilePlace | None:
    """Find the data of a tensor that the gateway has received, if it is in a block."""
    if not (isinstance(data, memoryview) and isinstance(block := data.obj, _ReceivedBlock)):
        return None
    skipped = np.frombuffer(data, np.uint8).ctypes.data - block.ctypes.data
    return block.place._replace(offset=block.place.offset + skipped)


def map_part(descriptor: int, offset: int, size: int, access: int) -> memoryview:
    """Map part of a file, from any offset. The view's `obj` is the mapping. Raises OSError."""
    lead = offset % _PAGE
    mapping = mmap.mmap(descriptor, lead + size, access=access, offset=offset - lead)
    return memoryview(mapping)[lead:]


def release_with(owner: object, flags: mmap.mmap | memoryview, index: int) -> None:
    """Clear a byte of shared memory when `owner` is collected, so that the sender can see it."""
    weakref.finalize(owner, _release, flags, index, os.getpid()).atexit = False


class SharedMemory:
    """One side's view of the shared memory. Each side sends through a pool of its own."""

    def __init__(self, descriptor: int, *, is_worker: bool, peer_is_frontend: bool = False) -> None:
        """A front-end process also uses this class, and passes `is_worker=True`."""
        self._peer_is_frontend = peer_is_frontend
        self._memory = mmap.mmap(descriptor, _TOTAL_BYTES)
        self._descriptor = None if is_worker else os.dup(descriptor)
        if self._descriptor is not None:
            weakref.finalize(self._memory, os.close, self._descriptor).atexit = False
        self._is_closed = False
        self._start = _PAGE + (POOL_BYTES if is_worker else 0)
        self._in_use: list[tuple[int, int]] = []  # This has each block's start and stop, sorted.
        self._received = weakref.WeakValueDictionary[int, _ReceivedBlock]()
        self._touched_up_to = self._start
        self._used_lately = False
        self._lock = threading.Lock()
        # These are the number of the batch that began last, and the time at which it began.
        self.begun = memoryview(self._memory)[:16].cast("Q")
        self.loan_flags = memoryview(self._memory)[16 : 16 + _MAX_INPUT_LOANS]

    def share(self, array: Array) -> Ext | None:
        """Copy an array into a block, and return its reference, or None if the pool is full."""
        reserved = self.reserve(array.nbytes)
        if reserved is None:
            return None
        reference, block = reserved
        np.copyto(np.ndarray(array.shape, array.dtype, block), array)
        return reference

    def reserve(self, size: int) -> tuple[Ext, Array] | None:
        """Take a block, and return its reference and its bytes, which the caller must fill."""
        start = self._take(_HEADER_BYTES + size)
        if start is None:
            return None
        block = np.frombuffer(self._memory, np.uint8, size, start + _HEADER_BYTES)
        return Ext(1, _BLOCK.pack(start, size)), block

    def open_block(self, _code: int, reference: memoryview) -> memoryview:
        """Decode a reference into a writable view, which holds the block while it lives."""
        place = bytes(reference)  # msgspec 0.19 gives the view a wrong len().
        start, size = _BLOCK.unpack(place) if len(place) == _BLOCK.size else (0, 0)
        if not _PAGE <= start <= _TOTAL_BYTES - _HEADER_BYTES - size:
            raise DecodeError("a tensor's block lies outside the shared memory")
        block: Any = np.frombuffer(self._memory, np.uint8, size, start + _HEADER_BYTES)
        if self._descriptor is not None:
            block = block.view(_ReceivedBlock)
            block.place = FilePlace(self._descriptor, start + _HEADER_BYTES, self._peer_is_frontend)
            self._received[start] = block
        release_with(block, self._memory, start)
        return memoryview(block)

    def take_back(self, tensors: Iterable[Tensor]) -> None:
        """Free the blocks of tensors that will not be sent after all."""
        for tensor in tensors:
            if isinstance(tensor.data, Ext) and not self._is_closed:
                self._memory[_BLOCK.unpack(tensor.data.data)[0]] = 0

    def trim(self) -> bool:
        """Give the free end of the pool back to the system, if it went unused since last time.

        Return whether another call may soon give back more.
        """
        with self._lock:
            idle, self._used_lately = not self._used_lately, False
            if idle and self._touched_up_to > self._start:
                self._forget_released()
                free = self._in_use[-1][1] if self._in_use else self._start
                free = max(free, self._touched_up_to - _MAX_TRIM_BYTES)
                if free < self._touched_up_to:
                    _free_pages(self._memory, free, self._touched_up_to)
                    self._touched_up_to = free
                    return True
            return not idle

    def close(self) -> None:
        """Let go of the memory. The file is freed with the last open block."""
        if self._peer_is_frontend:
            self._free_all_but_open_blocks()
        self.begun = memoryview(bytes(self.begun)).cast("Q")
        self.loan_flags = memoryview(bytearray())
        self._is_closed, self._touched_up_to = True, self._start
        del self._memory

    def _free_all_but_open_blocks(self) -> None:
        """Free a dead front end's pages, because a model may keep one of its blocks for ever."""
        free_from = _PAGE + POOL_BYTES
        for start, block in sorted(self._received.items()):
            stop = start + _whole_pages(_HEADER_BYTES + block.size)
            _free_pages(self._memory, free_from, start)
            weakref.finalize(block, _free_pages, self._memory, start, stop).atexit = False
            free_from = stop
        _free_pages(self._memory, free_from, _TOTAL_BYTES)

    def _take(self, size: int) -> int | None:
        if self._is_closed:
            return None
        size = _whole_pages(size)
        with self._lock:
            self._forget_released()
            # Take the first gap that fits, so as to reuse pages that are already mapped.
            start, position = self._start, 0
            for used_start, used_stop in self._in_use:
                if used_start - start >= size:
                    break
                start, position = used_stop, position + 1
            if start + size > self._start + POOL_BYTES:
                return None
            self._memory[start] = 1
            self._in_use.insert(position, (start, start + size))
            self._touched_up_to = max(self._touched_up_to, start + size)
            self._used_lately = True
            return start

    def _forget_released(self) -> None:
        self._in_use = [block for block in self._in_use if self._memory[block[0]]]


def _whole_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def _free_pages(memory: mmap.mmap, start: int, stop: int) -> None:
    if start < stop:
        memory.madvise(mmap.MADV_REMOVE, start, stop - start)


def _release(flags: mmap.mmap | memoryview, index: int, pid: int) -> None:
    # A model's forked child collects its own copies of the views, while the parent's live on.
    if os.getpid() == pid:
        flags[index] = 0

"""A worker's link to a gateway that is in the same process."""

from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, cast

from ..protocol import frames
from ..protocol.packets import Unpacker, pack
from ..protocol.shared_memory import SharedMemory
from ..worker.link import Link


class _NoSharedMemory:
    """Has no room for blocks, so that every tensor travels inside its frame."""

    def __init__(self) -> None:
        self.begun = [0, 0]
        self.loan_flags = ()

    def share(self, _array: object) -> None:
        pass

    def take_back(self, _tensors: object) -> None:
        pass

    def trim(self) -> bool:
        return False


class MemoryLink(Link):
    """Encodes frames as a socket would, so the same values are copied and the same ones refused."""

    def __init__(self, deliver: Callable[[list[frames.WorkerFrame]], None]) -> None:
        """`deliver` takes the worker's frames on any thread, even in a finalizer."""
        self.memory = cast(SharedMemory, _NoSharedMemory())
        self._work_packets: SimpleQueue[bytes] = SimpleQueue()
        self._side_packets: SimpleQueue[bytes] = SimpleQueue()
        unpacker = Unpacker(frames.WorkerFrame, _no_block)
        self._open(lambda packet: deliver(unpacker.feed(packet)))

    def give(self, frame: frames.Frame) -> None:
        """Send one of the gateway's frames to the worker. Raises ENCODING_ERRORS."""
        is_work = isinstance(frame, frames.WorkFrame)
        (self._work_packets if is_work else self._side_packets).put(pack([frame]))

    def close(self) -> None:
        """End both streams of the gateway's frames."""
        self._work_packets.put(b"")
        self._side_packets.put(b"")

    def work_frames(self) -> Iterator[frames.WorkFrame]:
        return _frames_in(self._work_packets, frames.WorkFrame)

    def side_frames(self, on_wake: Callable[[], None]) -> Iterator[frames.SideFrame]:
        return _frames_in(self._side_packets, frames.SideFrame)


def _frames_in(packets: SimpleQueue[bytes], frame_type: Any) -> Iterator[Any]:
    unpacker = Unpacker(frame_type, _no_block)
    for packet in iter(packets.get, b""):
        yield from unpacker.feed(packet)


def _no_block(_code: int, _reference: memoryview) -> None:
    raise ValueError("an embedded worker has no shared memory")

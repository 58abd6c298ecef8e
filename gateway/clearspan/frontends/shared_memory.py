"""The system shared-memory extension.

Regions are read and written through their descriptors, not mapped: a client that shrinks its
object then gets an error, where a mapping would kill the server with SIGBUS.
"""

import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from clearspan_engines.findings.catalogue.requests import FEATURE_UNAVAILABLE, SHARED_MEMORY_INVALID
from clearspan_engines.findings.finding import Fault, Status, name_list
from clearspan_engines.protocol.tensors import Tensor

from ..detectors.shared_memory_overlaps import SliceUse

_MAX_REGIONS = 4096


@dataclass
class SharedMemoryRegion:
    """A part of a client's shared-memory object. It owns `descriptor`."""

    name: str
    key: str
    offset: int
    byte_size: int
    descriptor: int

    def __post_init__(self) -> None:
        status = os.fstat(self.descriptor)
        self.object_id = status.st_dev, status.st_ino  # Several keys can name one object.

    def __del__(self) -> None:
        """Close the file once no request uses the region, so unregistering never has to wait."""
        os.close(self.descriptor)


class SharedMemorySlice(NamedTuple):
    """The part of a region that one tensor of a request names."""

    region: SharedMemoryRegion
    offset: int
    size: int
    tensor: str

    def read(self) -> bytes:
        data = os.pread(self.region.descriptor, self.size, self.region.offset + self.offset)
        if len(data) < self.size:
            raise self._shrunk()
        return data

    def write(self, data: bytes | memoryview) -> None:
        if len(data) > self.size:
            raise _fault(
                f"output `{self.tensor}` has {len(data)} bytes, but was given {self.size} in "
                f"the shared-memory region `{self.region.name}`",
                "raise its shared_memory_byte_size",
                actual_bytes=len(data),
            )
        start = self.region.offset + self.offset
        if os.fstat(self.region.descriptor).st_size < start + len(data):
            raise self._shrunk()
        os.pwrite(self.region.descriptor, data, start)

    def used_by(self, model: str, span_id: str, *, is_output: bool) -> SliceUse:
        """Describe the slice as a part of its object, for the detector of overlaps."""
        region = self.region
        start = region.offset + self.offset
        names = self.tensor, region.name, region.key, model, span_id
        return SliceUse(region.object_id, start, start + self.size, is_output, *names)

    def _shrunk(self) -> Fault:
        message = f"the object behind the shared-memory region `{self.region.name}` has shrunk"
        return _fault(message, "register it again")


class SliceContents(NamedTuple):
    """The bytes that were copied out of a slice."""

    data: bytes
    source: SharedMemorySlice


class SharedMemoryInput(Tensor, gc=False):
    """An input that came from a slice. `Exchange.submit` replaces it with a plain tensor."""

    source: SharedMemorySlice


class SharedMemoryRegions:
    """The regions that clients have registered, by name."""

    def __init__(self, *, is_allowed: bool) -> None:
        self._is_allowed = is_allowed
        self._regions: dict[str, SharedMemoryRegion] = {}
        # These keep the copies in front-end processes up to date.
        self.on_register: Callable[[SharedMemoryRegion], None] = lambda region: None
        self.on_unregister: Callable[[str], None] = lambda name: None

    def __iter__(self) -> Iterator[SharedMemoryRegion]:
        return iter(self._regions.values())

    def register(self, name: str, key: str, offset: int, byte_size: int) -> None:
        if not self._is_allowed:
            message = "shared memory is switched off by --allow-client-shm=false"
            raise Fault(FEATURE_UNAVAILABLE(message, "send binary tensors"))
        subject = f"the shared-memory region `{name[:200]}`"
        if name in self._regions:
            message = f"{subject} is registered already"
            raise _fault(message, "unregister it first", "ALREADY_EXISTS")
        if len(self._regions) >= _MAX_REGIONS:
            raise _fault(f"{subject} is past the limit of {_MAX_REGIONS}", "unregister some")
        file = key.lstrip("/")
        if not name or "/" in file or not file.isprintable() or offset < 0 or byte_size < 0:
            message = f"{subject} needs a name, a key such as `/data`, and sizes of at least 0"
            raise _fault(message, "use the key that the object was created with")
        try:
            descriptor = os.open(f"/dev/shm/{file}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            message = (
                f"{subject} names the key `{key[:200]}`, which cannot be opened: {error.strerror}"
            )
            hint = (
                "create it first; in containers, client and server must share /dev/shm, through "
                "`--ipc=host` or a volume"
            )
            raise _fault(message, hint) from None
        region = SharedMemoryRegion(name, key, offset, byte_size, descriptor)
        status = os.fstat(descriptor)
        size = status.st_size if stat.S_ISREG(status.st_mode) else -1
        if offset + byte_size > size:
            message = f"{subject} ends at byte {offset + byte_size}, but `{key}` has {max(0, size)}"
            raise _fault(message, "register a part that lies inside the object")
        self.add(region)

    def add(self, region: SharedMemoryRegion) -> None:
        self._regions[region.name] = region
        self.on_register(region)

    def unregister(self, name: str) -> None:
        """Forget a region, or all of them if the name is empty."""
        self._regions = {
            key: region for key, region in self._regions.items() if name and key != name
        }
        self.on_unregister(name)

    def status(self, name: str) -> list[dict[str, Any]]:
        return [
            {"name": r.name, "key": r.key, "offset": r.offset, "byte_size": r.byte_size}
            for r in ([self._find(name)] if name else self._regions.values())
        ]

    def find_slice(self, tensor: str, parameters: dict[str, Any]) -> SharedMemorySlice | None:
        """Return the slice that a tensor's parameters name, if they name one. Raises Fault."""
        if "shared_memory_region" not in parameters:
            return None
        region = self._find(str(parameters["shared_memory_region"]))
        offset = parameters.get("shared_memory_offset", 0)
        size = parameters.get("shared_memory_byte_size")
        if not (
            type(offset) is type(size) is int and 0 <= offset <= offset + size <= region.byte_size
        ):
            raise _fault(
                f"tensor `{tensor[:200]}` names {size!r:.40} bytes at offset {offset!r:.40} of the "
                f"shared-memory region `{region.name}`, which has {region.byte_size}",
                "give a shared_memory_offset and shared_memory_byte_size inside the region",
            )
        return SharedMemorySlice(region, offset, size, tensor)

    def _find(self, name: str) -> SharedMemoryRegion:
        if name not in self._regions:
            message = f"no shared-memory region is called `{name[:200]}`"
            raise _fault(message, f"those registered are {name_list(self._regions)}", "NOT_FOUND")
        return self._regions[name]


def _fault(message: str, hint: str, status: Status = "INVALID_ARG", **context: Any) -> Fault:
    return Fault(SHARED_MEMORY_INVALID(message, hint, **context).with_status(status))

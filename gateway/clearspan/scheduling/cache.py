"""The response cache's key and interface, and the cache in this process's memory."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from hashlib import blake2b
from typing import TYPE_CHECKING, Protocol

from msgspec import msgpack

from clearspan_engines.contract.frames import Response
from clearspan_engines.contract.tensors import Tensor

if TYPE_CHECKING:
    from .calls import Call
    from .model import Model

_ENTRY_OVERHEAD_BYTES = 512


def cache_key(model: Model, call: Call, *, shared: bool) -> bytes:
    """It covers all that a model can see, but for the request's id."""
    layout = sorted(call.step.inputs)
    parameters = sorted((call.options.parameters or {}).items())
    # In one server, any reload starts afresh. Between servers, only the files can be compared.
    code = [(m.name, m.version, m.digest) if shared else m.serial for m in model.parts()]
    digest = blake2b(
        msgpack.encode((code, layout, sorted(call.outputs), parameters)), digest_size=24
    )
    for tensor in sorted(call.inputs, key=lambda tensor: tensor.name):
        digest.update(tensor.data)
    return digest.digest()


class ResponseCache(Protocol):
    is_shared: bool

    def look_up(self, key: bytes, then: Callable[[Response | None], None]) -> None:
        """Calls `then` exactly once, now or later."""

    def put(self, key: bytes, response: Response) -> None: ...

    async def close(self) -> None: ...


class LocalCache:
    """The least recently used entry goes first."""

    is_shared = False

    def __init__(self, max_bytes: int) -> None:
        self._free_bytes = self._max_bytes = max_bytes
        self._entries: OrderedDict[bytes, Response] = OrderedDict()

    def look_up(self, key: bytes, then: Callable[[Response | None], None]) -> None:
        if response := self._entries.get(key):
            self._entries.move_to_end(key)
        then(response)

    def put(self, key: bytes, response: Response) -> None:
        size = _size(response)
        if size > self._max_bytes or key in self._entries:
            return
        while size > self._free_bytes:
            self._free_bytes += _size(self._entries.popitem(last=False)[1])
        # Copied, since a view would hold a block of a worker's shared memory.
        outputs = [
            Tensor(t.name, t.datatype, t.shape, bytes(t.data)) for t in response.outputs or ()
        ]
        self._entries[key] = Response(0, outputs, parameters=response.parameters)
        self._free_bytes -= size

    async def close(self) -> None:
        self._entries.clear()


def _size(response: Response) -> int:
    return _ENTRY_OVERHEAD_BYTES + sum(len(tensor.data) for tensor in response.outputs or ())

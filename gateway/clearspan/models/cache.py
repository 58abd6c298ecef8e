"""The response cache's key and interface, and the cache in this process's memory."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from hashlib import blake2b
from typing import Protocol

from msgspec import msgpack

from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.tensors import Tensor, total_bytes

from ..calls import Call

# Storing a response copies it on the event loop, so a larger one is not cached.
MAX_ENTRY_BYTES = 64 << 20
_ENTRY_OVERHEAD_BYTES = 512
# Hashing this much takes about 3 ms, so larger inputs are hashed on a thread.
_OFF_LOOP_HASH_BYTES = 2 << 20


def find_key(code: object, call: Call, then: Callable[[bytes], None]) -> None:
    """Pass the call's key to `then`: at once, or later if its inputs are large.

    The key covers all that a model can see, but for the request's id. `code` identifies the model.
    """
    layout = sorted(call.input_facts)
    parameters = sorted((call.options.parameters or {}).items())
    parts = [msgpack.encode((code, layout, sorted(call.outputs), parameters))]
    parts += [tensor.data for tensor in sorted(call.inputs, key=lambda tensor: tensor.name)]
    if sum(map(len, parts)) <= _OFF_LOOP_HASH_BYTES:
        then(_digest(parts))
    else:
        hashing = asyncio.get_running_loop().run_in_executor(None, _digest, parts)
        hashing.add_done_callback(lambda done: then(done.result()))


def _digest(parts: list[bytes]) -> bytes:
    digest = blake2b(digest_size=24)
    for part in parts:
        # hashlib releases the GIL for this, so the event loop keeps running.
        digest.update(part)
    return digest.digest()


class ResponseCache(Protocol):
    """Where responses are kept. It `is_shared` if other servers use the same entries."""

    is_shared: bool

    def look_up(self, key: bytes, then: Callable[[Response | None], None]) -> None:
        """Call `then` exactly once, now or later, with the response or with None for a miss."""

    def put(self, key: bytes, response: Response) -> None: ...

    async def close(self) -> None: ...


class LocalCache:
    """The cache in this process's memory. It evicts the least recently used entry first."""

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
        # The data is copied, since a view would hold a block of a worker's shared memory.
        outputs = [
            Tensor(t.name, t.datatype, t.shape, bytes(t.data)) for t in response.outputs or ()
        ]
        self._entries[key] = Response(0, outputs, parameters=response.parameters)
        self._free_bytes -= size

    async def close(self) -> None:
        self._entries.clear()


def _size(response: Response) -> int:
    return _ENTRY_OVERHEAD_BYTES + total_bytes(response.outputs or ())

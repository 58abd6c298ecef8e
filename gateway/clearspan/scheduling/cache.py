"""The response cache: the least recently used entry goes first."""

from __future__ import annotations

from collections import OrderedDict
from hashlib import blake2b
from typing import TYPE_CHECKING

from msgspec import msgpack

from clearspan_engines.contract.frames import Response
from clearspan_engines.contract.tensors import Tensor

if TYPE_CHECKING:
    from .calls import Call
    from .model import Model

_ENTRY_OVERHEAD_BYTES = 512


def cache_key(model: Model, call: Call) -> bytes:
    """It covers all that a model can see, but for the request's id."""
    layout = sorted(call.step.inputs)
    parameters = sorted((call.options.parameters or {}).items())
    identity = (model.serial, layout, sorted(call.outputs), parameters)
    digest = blake2b(msgpack.encode(identity), digest_size=24)
    for tensor in sorted(call.inputs, key=lambda tensor: tensor.name):
        digest.update(tensor.data)
    return digest.digest()


class ResponseCache:
    def __init__(self, max_bytes: int) -> None:
        self._free_bytes = self._max_bytes = max_bytes
        self._entries: OrderedDict[bytes, Response] = OrderedDict()

    def get(self, key: bytes) -> Response | None:
        if response := self._entries.get(key):
            self._entries.move_to_end(key)
        return response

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


def _size(response: Response) -> int:
    return _ENTRY_OVERHEAD_BYTES + sum(len(tensor.data) for tensor in response.outputs or ())

"""Sends a value between the gateway and a helper process, which reads it with `pickle.load`.

Unlike multiprocessing, this pickles straight to the socket. Large byte strings then pass between
the socket and their own memory, with no copy made while the GIL is held.
"""

import pickle
from io import BufferedIOBase
from typing import Any


def send(value: Any, channel: BufferedIOBase) -> None:
    pickler = pickle.Pickler(channel, protocol=5)
    pickler.dispatch_table = {memoryview: _as_bytes}
    pickler.dump(value)
    channel.flush()


def _as_bytes(view: memoryview) -> tuple[Any, ...]:
    return bytes, (pickle.PickleBuffer(view.toreadonly()),)

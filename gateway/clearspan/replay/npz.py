"""Saves tensors as an .npz file that `np.load` opens without pickle, and reads them back.

Each tensor is one array, under its own key. Where an array cannot say everything, the entry
`__tensors__` has the rest as JSON. That is so for BF16, which is saved as FP32; for BYTES that
end in NUL, which numpy's strings drop; for a key that a zip file cannot hold; and for data that
fits no array, which is saved as raw bytes.
"""

import json
import math
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np

from clearspan_engines.protocol.tensors import (
    DTYPES,
    Array,
    Tensor,
    byte_size,
    datatype_of,
    narrow_to_bf16,
    pack_elements,
    to_array,
    to_bytes,
    widen_bf16,
)

NOTES_KEY = "__tensors__"
# numpy pads every string to the longest, so one long element among many could fill the memory.
_MAX_PADDING_BYTES = 64 << 20
_MAX_KEY_CHARS = 200
# Such a key would be cut short, be mistaken for another, or leave the folder when it is unzipped.
_UNSAFE_IN_KEY = re.compile(r"[\0-\x1f\\]|^/|(?<![^/])\.\.(?![^/])|\.(?=npy$)")


def array_or_none(tensor: Tensor) -> Array | None:
    """Return a tensor's values, with BF16 as FP32, or None if its data does not fit its layout."""
    if tensor.datatype not in DTYPES or any(size < 0 for size in tensor.shape):
        return None
    if byte_size(tensor.datatype, tensor.shape) not in (None, len(tensor.data)):
        return None
    try:
        array = to_array(tensor)
    except (ValueError, OverflowError):
        return None
    if tensor.datatype == "BF16":
        return widen_bf16(array.reshape(-1)).reshape(array.shape)
    return array


def write_npz(file: Path | IO[bytes], tensors: Iterable[tuple[str, Tensor]]) -> list[str]:
    """Save each tensor under its key, and return the keys, of which some may have changed."""
    notes: dict[str, dict[str, Any]] = {}
    keys: dict[str, None] = {}
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for wanted, tensor in tensors:
            key = _UNSAFE_IN_KEY.sub("_", wanted[:_MAX_KEY_CHARS]) or "_"
            while key in keys or key == NOTES_KEY:
                key += "_"
            array, note = _stored_form(tensor)
            if note or key != wanted:
                layout = {"datatype": tensor.datatype, "shape": tensor.shape}
                notes[key] = {"key": wanted, **layout, **note}
            keys[key] = None
            _add(archive, key, array)
        if notes:
            _add(archive, NOTES_KEY, np.array(json.dumps(notes)))
    return list(keys)


def read_npz(file: Path) -> dict[str, Tensor]:
    """Read what `write_npz` saved. Each tensor has the key that it was given as its name."""
    with np.load(file) as archive:
        arrays = dict(archive)
    notes = json.loads(arrays.pop(NOTES_KEY).item()) if NOTES_KEY in arrays else {}
    tensors = (_restored(key, array, notes.get(key, {})) for key, array in arrays.items())
    return {tensor.name: tensor for tensor in tensors}


def _add(archive: zipfile.ZipFile, key: str, array: Array) -> None:
    # `np.savez` takes keys as arguments, so it cannot save a tensor that is named `file`.
    with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
        np.save(entry, array, allow_pickle=False)


def _stored_form(tensor: Tensor) -> tuple[Array, dict[str, Any]]:
    array = array_or_none(tensor)
    if array is not None and tensor.datatype != "BYTES":
        return array, {"widened": True} if tensor.datatype == "BF16" else {}
    if array is not None:
        elements = array.reshape(-1).tolist()
        lengths = list(map(len, elements))
        if max(lengths, default=0) * math.prod(tensor.shape) - sum(lengths) <= _MAX_PADDING_BYTES:
            ends_in_nul = any(element.endswith(b"\0") for element in elements)
            strings = np.array(elements, "S").reshape(array.shape)
            return strings, {"lengths": lengths} if ends_in_nul else {}
    return np.frombuffer(tensor.data, np.uint8), {"raw": True}


def _restored(key: str, array: Array, note: dict[str, Any]) -> Tensor:
    datatype = note.get("datatype") or datatype_of(array.dtype) or ""
    if note.get("raw"):
        data = array.tobytes()
    elif "lengths" in note:
        pairs = zip(array.reshape(-1).tolist(), note["lengths"], strict=True)
        data = pack_elements(element.ljust(length, b"\0") for element, length in pairs)
    else:
        data = to_bytes(
            narrow_to_bf16(array.reshape(-1)) if datatype == "BF16" else array, datatype
        )
    return Tensor(note.get("key", key), datatype, tuple(note.get("shape", array.shape)), data)

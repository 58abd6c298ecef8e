"""Reads the parameters CLEARSPAN_PAD and CLEARSPAN_TRIM. `checks/padding.py` reports mistakes."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from clearspan_engines.protocol.tensors import DTYPES, FLOAT_TYPES, narrow_to_bf16

from .schema import ModelConfig, protocol_type

PAD_PARAMETER = "CLEARSPAN_PAD"
TRIM_PARAMETER = "CLEARSPAN_TRIM"
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


def entries(config: ModelConfig, parameter: str) -> Iterator[tuple[str, str | None]]:
    """Yield the two sides of each `NAME=VALUE` in a parameter. Without `=`, the value is None."""
    text = config.parameters[parameter].string_value if parameter in config.parameters else ""
    for entry in filter(str.strip, text.split(",")):
        name, equals, value = entry.partition("=")
        yield name.strip(), value.strip() if equals else None


def pad_values(config: ModelConfig) -> dict[str, bytes]:
    """Return the element that each input is padded with, leaving out the invalid entries."""
    datatypes = {tensor.name: protocol_type(tensor.data_type) for tensor in config.input}
    values = {}
    for name, text in entries(config, PAD_PARAMETER):
        if text is not None and datatypes.get(name) in DTYPES:
            with suppress(ValueError):
                values[name] = encode_element(text, datatypes[name])
    return values


def trims(config: ModelConfig) -> dict[str, tuple[str, ...]]:
    """Return the inputs whose lengths each output is cut to, in the order that they are listed."""
    sources: dict[str, tuple[str, ...]] = {}
    for name, source in entries(config, TRIM_PARAMETER):
        if source:
            sources[name] = (*sources.get(name, ()), source)
    return sources


def encode_element(text: str, datatype: str) -> bytes:
    """Return the bytes of one element, or raise a ValueError whose text says what would fit."""
    if datatype == "BYTES":
        return text.encode()
    if datatype == "BOOL":
        if text.lower() not in _TRUTH:
            raise ValueError("true or false")
        return bytes([_TRUTH[text.lower()]])
    if datatype in FLOAT_TYPES:
        return _encode_float(text, datatype)
    limits = np.iinfo(DTYPES[datatype])
    with suppress(ValueError):
        if limits.min <= (number := int(text.removesuffix(".0"))) <= limits.max:
            return np.array(number, DTYPES[datatype]).tobytes()
    raise ValueError(f"a whole number from {limits.min} to {limits.max}")


def _encode_float(text: str, datatype: str) -> bytes:
    dtype = DTYPES["FP32" if datatype == "BF16" else datatype]
    largest = float(np.finfo(dtype).max)
    with suppress(ValueError), np.errstate(over="ignore"):
        array = np.array([float(text)]).astype(dtype)
        if "inf" in text.lower() or not math.isinf(array[0]):
            return (narrow_to_bf16(array) if datatype == "BF16" else array).tobytes()
    raise ValueError(f"a number from {-largest:g} to {largest:g}, `inf` or `-inf`")

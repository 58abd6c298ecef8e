"""Describes how a tensor differs from its declaration, in the same words wherever it is noticed."""

from typing import Any, NamedTuple

from ..findings.catalogue.tensors import BYTE_SIZE_MISMATCH, DTYPE_MISMATCH, SHAPE_MISMATCH
from ..findings.finding import Code
from ..protocol.signature import TensorSpec, fits
from ..protocol.tensors import DTYPES, Shape, byte_size, describe


class Mismatch(NamedTuple):
    """The parts of a finding about a tensor. `remedy` completes the sentence "make MODEL ..."."""

    code: Code
    actual: str
    expected: str
    remedy: str
    context: dict[str, Any]


def find_mismatch(
    spec: TensorSpec, pattern: Shape, batched: bool, datatype: str, shape: Shape
) -> Mismatch | None:
    """Compare a tensor with `spec`. `pattern` is the spec's shape, before or after `reshape`."""
    if datatype == spec.datatype and fits(shape, pattern):
        return None
    actual, expected = describe(datatype, shape), describe(spec.datatype, pattern)
    context: dict[str, Any] = {
        "actual_datatype": datatype,
        "actual_shape": shape,
        "expected_datatype": spec.datatype,
        "expected_shape": pattern,
        "declared_at": spec.where,
    }
    if datatype != spec.datatype:
        remedy = f"convert it with `.astype({_numpy_type(spec.datatype)})`"
        return Mismatch(DTYPE_MISMATCH, actual, expected, remedy, context)
    if batched and fits(shape, pattern[1:]):
        remedy = "keep the batch dimension in front, with one row for each row of the request"
        return Mismatch(SHAPE_MISMATCH, actual, expected, remedy, context)

    rows = shape[:1] if len(shape) == len(pattern) and shape[:1] != (0,) else (1,)
    expected_bytes = byte_size(datatype, (*rows, *pattern[1:]) if batched else pattern)
    actual_bytes = byte_size(datatype, shape)
    if expected_bytes is None or expected_bytes == actual_bytes:
        return Mismatch(SHAPE_MISMATCH, actual, expected, f"produce {expected}", context)
    context |= {"expected_bytes": expected_bytes, "actual_bytes": actual_bytes}
    # With a size that is merely different, the shapes say more than the bytes do.
    by_bytes = actual_bytes == 0 or spec.reshape is not None
    return Mismatch(
        BYTE_SIZE_MISMATCH if by_bytes else SHAPE_MISMATCH,
        f"{actual} ({actual_bytes} bytes)",
        f"{expected} ({expected_bytes} bytes)",
        f"produce {expected}" + (" even when it finds nothing" if actual_bytes == 0 else ""),
        context,
    )


def _numpy_type(datatype: str) -> str:
    # BF16 travels as uint16, but converting to that would make integers of the values.
    return "ml_dtypes.bfloat16" if datatype == "BF16" else f"np.{DTYPES[datatype].type.__name__}"

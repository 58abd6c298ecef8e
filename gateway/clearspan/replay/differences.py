"""Measures how two sets of responses differ, and decides whether that is more than rounding.

Two floats agree if `|after - before| <= atol + rtol * |before|`, as in numpy. A fixed `atol` would
hide every change in a tensor of tiny values, so the default follows the size of the tensor's own.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Literal

import numpy as np

from clearspan_engines.protocol.tensors import (
    FLOAT_TYPES,
    Array,
    Tensor,
    describe,
    to_array,
    widen_bf16,
)

from .. import wording
from ..storage.captures import checksums_of
from ..tracing.schema import Document

Responses = Sequence[Sequence[Tensor]]
Kind = Literal["values", "shape", "datatype", "missing", "responses", "error"]

# The first number is the default rtol. The second is the error that cancellation may leave in any
# element, as a share of the tensor's largest.
_ROUNDING = {
    "FP64": (1e-9, 1e-14),
    "FP32": (5e-5, 1e-6),
    "FP16": (3e-3, 1e-3),
    "BF16": (2e-2, 4e-3),
}
# An unchanged value of this size may be a mask, as in logits, and says nothing of the others.
_MASK_MAGNITUDE = 1e4
_SCALE_SAMPLE = 1 << 16
_CHUNK_ELEMENTS = 1 << 20
_EXCERPT_BYTES = 40
_OPENAI_OUTPUT = "openai_response"


@dataclass(frozen=True)
class Tolerance:
    """What to forgive. None stands for the datatype's default.

    Integers are often IDs, so only an explicit `atol` applies to them.
    """

    rtol: float | None = None
    atol: float | None = None


@dataclass(frozen=True)
class TensorDifference:
    """How one output differs, over all the responses to a request.

    The sizes are None for text, and infinite where only one side has NaN or an infinity.
    """

    tensor: str
    kind: Kind
    beyond_tolerance: bool = True
    max_abs: float | None = None
    max_rel: float | None = None  # This is relative to the value before.
    mean_abs: float | None = None
    # These count the elements beyond the tolerance, or if there are none, those that differ at all.
    differing: int = 0
    elements: int = 0
    response: int = 0  # This is the index of the first response that differs.
    before: str = ""  # These two describe the sides, except where numbers differ.
    after: str = ""

    @property
    def share(self) -> float:
        return self.differing / self.elements if self.elements else 1.0


def compare_responses(
    before: Responses, after: Responses, tolerance: Tolerance
) -> list[TensorDifference]:
    """Return one difference for each output that is not identical, the ones that matter first."""
    names = dict.fromkeys(tensor.name for each in (*before, *after) for tensor in each)
    found = (_compare_output(name, before, after, tolerance) for name in names)
    return sorted(filter(None, found), key=lambda each: not each.beyond_tolerance)


def difference_document(difference: TensorDifference) -> Document:
    """Return the JSON form. An infinite size is null there, and `not_finite` is true."""
    document = asdict(difference) | {"share": difference.share}
    for key in ("max_abs", "max_rel", "mean_abs"):
        if document[key] is not None and not math.isfinite(document[key]):
            document[key] = None
    return document | {"not_finite": difference.max_abs == math.inf}


def word_difference(difference: TensorDifference | Document) -> str:
    """Word a difference, or its JSON form, as a clause. The name in it is not yet escaped."""
    it = difference_document(difference) if isinstance(difference, TensorDifference) else difference
    name, before, after = f"`{it['tensor']}`", it["before"], it["after"]
    if it["kind"] == "error":
        if before and after:
            return f"it fails in another way: {after}"
        return f"it fails: {after}" if after else f"it no longer fails with: {before}"
    if it["kind"] == "responses" and after == "0":
        return f"{name} is missing"
    if it["kind"] == "missing":
        return f"{name} is missing" if before else f"{name} is new"
    if it["kind"] == "responses":
        return f"{name} comes in {wording.counted(int(after), 'response')}, not {before}"
    if it["kind"] != "values":
        return f"{name} is {after}, not {before}"
    text = f"{name} differs"
    if it["not_finite"]:
        text += ", with NaN or infinity on one side only,"
    elif it["max_abs"] is not None:
        text += f" by up to {it['max_abs']:.3g}"
        text += "" if it["max_rel"] is None else f" (relative {it['max_rel']:.3g})"
    if it["elements"] > 1:
        text += f" in {wording.percent(it['share'])} of its elements"
    if before or after:
        text += f", as in {after} for {before}"
    if it["response"]:
        text += f", from response {it['response'] + 1} on"
    return text.rstrip(",") + ("" if it["beyond_tolerance"] else ", which is within the tolerance")


def numbers_of(tensor: Tensor) -> Array:
    """Return a tensor's elements as a flat array, with BF16 as FP32."""
    array = to_array(tensor).reshape(-1)
    return widen_bf16(array) if tensor.datatype == "BF16" else array


def _compare_output(
    name: str, before: Responses, after: Responses, tolerance: Tolerance
) -> TensorDifference | None:
    olds, news = ([t for each in side for t in each if t.name == name] for side in (before, after))
    if before and after and not (olds and news):
        old_layout, new_layout = (_layout(side[0]) if side else "" for side in (olds, news))
        return TensorDifference(name, "missing", before=old_layout, after=new_layout)
    if name == _OPENAI_OUTPUT and all(each.datatype == "BYTES" for each in (*olds, *news)):
        is_same = checksums_of([olds]) == checksums_of([news])
        return None if is_same else TensorDifference(name, "values", differing=1, elements=1)
    if len(olds) != len(news):
        return TensorDifference(name, "responses", before=str(len(olds)), after=str(len(news)))
    parts = []
    for index, (old, new) in enumerate(zip(olds, news, strict=True)):
        if old.datatype != new.datatype or tuple(old.shape) != tuple(new.shape):
            kind: Kind = "shape" if old.datatype == new.datatype else "datatype"
            return TensorDifference(
                name, kind, response=index, before=_layout(old), after=_layout(new)
            )
        if bytes(old.data) != bytes(new.data):
            parts += [replace(part, response=index) for part in _compare(old, new, tolerance)]
    return _joined(parts, sum(math.prod(each.shape) for each in olds))


def _layout(tensor: Tensor) -> str:
    return describe(tensor.datatype, tensor.shape)


def _joined(parts: list[TensorDifference], elements: int) -> TensorDifference | None:
    parts = [part for part in parts if part.differing]
    if not parts:
        return None
    worst = [part for part in parts if part.beyond_tolerance] or parts
    joined = replace(worst[0], differing=sum(part.differing for part in worst), elements=elements)
    if joined.max_abs is None:
        return joined
    return replace(
        joined,
        max_abs=max(part.max_abs or 0 for part in worst),
        max_rel=max(part.max_rel or 0 for part in worst),
        mean_abs=sum((part.mean_abs or 0) * (part.elements / elements) for part in parts),
    )


def _compare(old: Tensor, new: Tensor, tolerance: Tolerance) -> list[TensorDifference]:
    """Compare two tensors of one layout, in chunks, so that the temporary arrays stay small."""
    before, after = numbers_of(old), numbers_of(new)
    if old.datatype in ("BYTES", "BOOL"):
        unequal = np.flatnonzero(before != after)
        found = TensorDifference(old.name, "values", differing=unequal.size)
        if old.datatype == "BYTES" and unequal.size:
            was, now = _excerpts(before[unequal[0]], after[unequal[0]])
            found = replace(found, before=was, after=now)
        return [found]
    with np.errstate(all="ignore"):
        rtol, atol = 0.0, tolerance.atol or 0.0
        if old.datatype in FLOAT_TYPES:
            rtol, atol = _float_bounds(old.datatype, before, after, tolerance)
        chunks = (slice(at, at + _CHUNK_ELEMENTS) for at in range(0, before.size, _CHUNK_ELEMENTS))
        return [_measure(old.name, before[chunk], after[chunk], rtol, atol) for chunk in chunks]


def _excerpts(before: bytes, after: bytes) -> list[str]:
    """Quote two texts around the first byte at which they differ."""
    length = min(len(before), len(after))
    unequal = np.frombuffer(before, np.uint8, length) != np.frombuffer(after, np.uint8, length)
    first = int(unequal.argmax()) if unequal.any() else length
    start = max(0, first - _EXCERPT_BYTES // 2)
    end = start + _EXCERPT_BYTES
    return [
        "..." * (start > 0)
        + repr(text[start:end].decode(errors="replace"))
        + "..." * (end < len(text))
        for text in (before, after)
    ]


def _measure(name: str, before: Array, after: Array, rtol: float, atol: float) -> TensorDifference:
    elements = before.size
    unequal = (before != after) & ~(np.isnan(before) & np.isnan(after))
    before, after = before[unequal], after[unequal]
    if before.dtype.kind == "f":
        gaps = np.abs(after.astype(np.float64) - before)
    else:
        # As floats, integers beyond 2**53 would lose the very bits that differ.
        high, low = np.maximum(before, after), np.minimum(before, after)
        gaps = (high.astype(np.uint64) - low.astype(np.uint64)).astype(np.float64)
    sizes = np.abs(before.astype(np.float64))
    unbounded = ~np.isfinite(gaps)
    gaps[unbounded], sizes[unbounded] = np.inf, 1
    beyond = unbounded | (gaps > atol + rtol * sizes)
    counted = beyond if beyond.any() else ~beyond
    return TensorDifference(
        name,
        "values",
        bool(beyond.any()),
        max_abs=float(gaps[counted].max(initial=0)),
        max_rel=float((gaps / sizes)[counted].max(initial=0)),
        mean_abs=float((gaps / elements).sum()),
        differing=int(counted.sum()),
        elements=elements,
    )


def _float_bounds(
    datatype: str, before: Array, after: Array, tolerance: Tolerance
) -> tuple[float, float]:
    """Return the rtol and the atol for one tensor."""
    if before.size > _SCALE_SAMPLE:
        # A regular stride could fall on one column of a matrix.
        picks = np.random.default_rng(0).integers(before.size, size=_SCALE_SAMPLE)
        before, after = before[picks], after[picks]
    rtol, cancellation = _ROUNDING[datatype]
    if datatype == "FP64" and _is_widened(before) and _is_widened(after):
        rtol, cancellation = _ROUNDING["FP32"]
    atol = tolerance.atol
    if atol is None:
        sizes = np.abs(before.astype(np.float64))
        is_mask = (sizes >= _MASK_MAGNITUDE) & (before == after)
        # Padding repeats one value, so each value counts once.
        sizes = np.unique(sizes[np.isfinite(sizes) & (sizes > 0) & ~is_mask])
        typical, largest = (sizes[(sizes.size - 1) // 2], sizes[-1]) if sizes.size else (0, 0)
        share = rtol if tolerance.rtol is None else min(rtol, tolerance.rtol)
        smallest_step = float(np.finfo(before.dtype).smallest_subnormal)
        atol = float(max(share * typical, cancellation * largest, smallest_step))
    return rtol if tolerance.rtol is None else tolerance.rtol, atol


def _is_widened(values: Array) -> bool:
    """Say whether FP64 values seem to have been computed as FP32. Whole numbers prove nothing."""
    fits = np.array_equal(values.astype(np.float32), values, equal_nan=True)
    return fits and not np.array_equal(np.rint(values), values, equal_nan=True)

"""Describes one captured call and its values. The result is what `capture ID --json` prints."""

import base64
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from clearspan_engines.protocol.frames import SEQUENCE_END, SEQUENCE_START
from clearspan_engines.protocol.tensors import Array, Tensor

from ..storage.captures import Capture, CapturedCall
from ..tracing.schema import SCHEMA, Document
from .npz import array_or_none


def capture_document(capture: Capture, call: CapturedCall, max_values: int | None) -> Document:
    """Describe one of a capture's calls, with at most `max_values` of each tensor's values."""
    options = call.options
    sequence = {
        "id": options.sequence_id,
        "start": bool(options.flags & SEQUENCE_START),
        "end": bool(options.flags & SEQUENCE_END),
    }
    responses = [[_tensor(t, max_values) for t in each] for each in call.responses or ()]
    return {
        "schema": SCHEMA,
        "span_id": capture.span_id,
        "status": capture.outcome if call is capture.request else call.status,
        "request_status": capture.outcome,
        "time_unix_ns": capture.wall_ns or None,
        "models": list(dict.fromkeys(each.model for each in capture.calls())),
        "model": call.model,
        "version": call.version,
        "code": call.error or None,
        "request_id": options.id,
        "parameters": {key: _finite(value) for key, value in (options.parameters or {}).items()},
        "sequence": sequence if options.sequence_id else None,
        "batch_mates": call.mates,
        "inputs": [_tensor(tensor, max_values) for tensor in call.inputs],
        "response_count": call.answers.count,
        "responses": None if call.responses is None else responses,
        "why_no_outputs": call.why_no_outputs() or None,
    }


def keyed_tensors(call: CapturedCall) -> Iterator[tuple[str, Tensor]]:
    """Yield a call's tensors, each with its key in an .npz file."""
    for tensor in call.inputs:
        yield tensor.name, tensor
    for number, outputs in enumerate(call.responses or ()):
        for tensor in outputs:
            yield f"outputs/{f'{number}/' if call.decoupled else ''}{tensor.name}", tensor


def _tensor(tensor: Tensor, max_values: int | None) -> Document:
    document: Document = {
        "name": tensor.name,
        "datatype": tensor.datatype,
        "shape": list(tensor.shape),
        "bytes": len(tensor.data),
    }
    array = array_or_none(tensor)
    if array is None:
        return document | {"data": None, "raw": _base64(bytes(tensor.data[:max_values]))}
    flat = array.reshape(-1)
    if flat.dtype.kind in "iuf":
        document |= _statistics(flat)
    shown = flat[:max_values].tolist()
    return document | {"data": list(map(_text if tensor.datatype == "BYTES" else _finite, shown))}


def _statistics(values: Array) -> Document:
    finite = values[np.isfinite(values)]
    nans = int(np.isnan(values).sum())
    low, high = (finite.min().item(), finite.max().item()) if finite.size else (None, None)
    return {"min": low, "max": high, "nan": nans, "infinite": values.size - finite.size - nans}


def _finite(value: Any) -> Any:
    """Spell out NaN and the infinities, which JSON has no numbers for."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else f"{'-' if value < 0 else ''}Infinity"
    return value


def _text(element: bytes) -> str | Document:
    try:
        return element.decode()
    except UnicodeDecodeError:
        return _base64(element)


def _base64(data: bytes) -> Document:
    return {"base64": base64.b64encode(data).decode()}

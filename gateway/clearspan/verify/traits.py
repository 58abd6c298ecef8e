"""Finds what the requests that differ have in common, which those that agree lack."""

from collections.abc import Iterator, Sequence

import numpy as np

from clearspan_engines.protocol.tensors import Tensor

from .. import wording
from ..analysis.service.contrasts import Attribute, Traits, find_contrasts
from ..replay.differences import numbers_of
from ..tracing.schema import Document
from .judging import RequestEvidence

_MIN_REQUESTS = 3
_MAX_TRAITS = 3
_MAX_VALUE_CHARS = 40
_SUBJECTS = {
    "client": "the client",
    "parameter": "parameter `{}`",
    "position": "the place in its sequence",
    "shape": "the shape of `{}`",
    "value": "`{}`",
    "not_finite": "`{}`",
    "not_ascii": "`{}`",
    "largest": "the largest value of `{}`",
    "smallest": "the smallest value of `{}`",
    "elements": "the number of elements in `{}`",
    "text_bytes": "the longest text in `{}`",
}


def shared_traits(requests: Sequence[RequestEvidence]) -> list[Document]:
    """Return the traits that best tell the differing requests from the rest, each with a clause."""
    if all(each.differences for each in requests) or not any(each.differences for each in requests):
        return []
    differing, agreeing = (
        [_traits(each) for each in requests if bool(each.differences) is wanted]
        for wanted in (True, False)
    )
    found = find_contrasts(differing, agreeing, _word_amount, _MIN_REQUESTS)
    return [
        trait
        | {"summary": f"{_SUBJECTS[trait['field']].format(trait['name'])} is {trait['value']}"}
        for trait in found[:_MAX_TRAITS]
    ]


def _traits(evidence: RequestEvidence) -> Traits:
    call = evidence.request.call
    labels = [(Attribute("client"), f"`{evidence.request.capture.client}`")]
    labels = labels if evidence.request.capture.client else []
    for key, value in (call.options.parameters or {}).items():
        labels.append((Attribute("parameter", key), _clipped(value)))
    amounts: list[tuple[Attribute, float]] = []
    if call.options.sequence_id:
        place = next(n for n, each in enumerate(evidence.case, 1) if each is evidence.request)
        amounts.append((Attribute("position"), place))
    for tensor in call.inputs:
        for field, value in _describe(tensor):
            if isinstance(value, str):
                labels.append((Attribute(field, tensor.name), value))
            else:
                amounts.append((Attribute(field, tensor.name), value))
    return Traits(labels, amounts)


def _describe(tensor: Tensor) -> Iterator[tuple[str, str | float]]:
    """Yield an input's traits: a label as text, and an amount as a number."""
    values = numbers_of(tensor)
    yield "shape", wording.shape(tensor.shape)
    yield "elements", values.size
    if values.size == 1:
        yield "value", _clipped(values.item())
    if not values.size:
        return
    if tensor.datatype == "BYTES":
        yield "text_bytes", max(map(len, values))
        if not all(text.isascii() for text in values):
            yield "not_ascii", "not all ASCII"
        return
    finite = values[np.isfinite(values)]
    if finite.size < values.size:
        yield "not_finite", "in part NaN or infinite"
    if finite.size:
        yield "largest", float(finite.max())
        yield "smallest", float(finite.min())


def _clipped(value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return f"`{text[:_MAX_VALUE_CHARS]}{'...' if len(text) > _MAX_VALUE_CHARS else ''}`"


def _word_amount(attribute: Attribute, amount: float) -> str:
    return wording.size(amount) if attribute.field == "text_bytes" else f"{amount:,.6g}"

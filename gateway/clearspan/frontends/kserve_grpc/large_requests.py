"""Shrinks a large ModelInferRequest to a message that the gateway can parse quickly."""

from typing import Any

from msgspec import Struct
from tritonclient.grpc import service_pb2

from clearspan_engines.findings.finding import Finding

from ..inference import MAX_RANK, check_value_count, too_many_tensors
from ..offload import catch_fault
from .contents import parse, typed_contents


class TensorContents(Struct, gc=False):
    """The tensor data that was taken out of a message."""

    raw: Any  # This is a sequence, with a buffer for each entry of raw_input_contents.
    # These are the packed typed contents, by the index of their input. An input that could not be
    # packed has its finding instead, which `read_inputs` raises when it reaches that input.
    typed: dict[int, bytes | Finding] | None = None
    # This refuses the whole request. It is raised later, so that the trace has the id and model.
    refusal: Finding | None = None


def shrink(data: bytes | memoryview, max_tensors: int) -> tuple[bytes, TensorContents]:
    """Return the message without its tensor data or unknown fields, and that data."""
    request = parse(service_pb2.ModelInferRequest, data)
    if refusal := catch_fault(_check_counts, request, max_tensors):
        names = {key: getattr(request, key) for key in ("model_name", "model_version", "id")}
        return type(request)(**names).SerializeToString(), TensorContents((), None, refusal)
    request.DiscardUnknownFields()
    typed = {}
    for index, entry in enumerate(request.inputs):
        # `read_inputs` refuses a shape with too many dimensions, so its contents need no packing.
        if entry.contents.ListFields() and len(entry.shape) <= MAX_RANK:
            typed[index] = catch_fault(typed_contents, entry)
        entry.ClearField("contents")
    raw = list(request.raw_input_contents)
    request.ClearField("raw_input_contents")
    return request.SerializeToString(), TensorContents(raw, typed)


def _check_counts(request: Any, max_tensors: int) -> None:
    if max(len(request.inputs), len(request.outputs)) > max_tensors:
        raise too_many_tensors(max_tensors)
    check_value_count(
        len(request.parameters)
        + len(request.raw_input_contents)
        + sum(len(entry.shape) + len(entry.parameters) for entry in request.inputs)
        + sum(len(entry.parameters) for entry in request.outputs)
    )

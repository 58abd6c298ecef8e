"""Reads and writes KServe's gRPC messages.

The front end, remote models and replay share the parameters and typed contents. The last two also
act as clients, so they build requests and read outputs here.
"""

import io
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from tritonclient.grpc import service_pb2

from clearspan_engines.protocol.frames import SEQUENCE_END, SEQUENCE_START, Options, Parameters
from clearspan_engines.protocol.tensors import (
    DTYPES,
    Tensor,
    byte_size,
    describe,
    element_bounds,
    pack_elements,
)

# This metadata key makes a stream's `traceparent` the parent of its requests, not a link.
ONE_TRACE = "clearspan-one-trace"
# With this metadata key, ModelReady also says yes for a model that a request would load on demand.
COLD_IS_READY = "clearspan-cold-is-ready"
CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
]
# This maps a datatype to the field of InferTensorContents that holds its values.
CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "UINT64": "uint64_contents",
    "INT64": "int64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
_CHUNK_ELEMENTS = 8192
_PARAMETER_FIELDS = {
    bool: "bool_param",
    int: "int64_param",
    float: "double_param",
    str: "string_param",
}


def read_parameters(parameters: Any) -> dict[str, Any]:
    """Convert a protobuf map of InferParameter to a dict."""
    values = {}
    for key in parameters:
        parameter = parameters[key]
        if field := parameter.WhichOneof("parameter_choice"):
            values[key] = getattr(parameter, field)
    return values


def write_parameters(target: Any, values: Mapping[str, Any]) -> None:
    """Copy `values` into a protobuf map of InferParameter."""
    for key, value in values.items():
        is_large = type(value) is int and value >= 2**63
        setattr(target[key], "uint64_param" if is_large else _PARAMETER_FIELDS[type(value)], value)


def pack_contents(datatype: str, values: Sequence[Any]) -> bytes:
    """Pack typed contents into a tensor's bytes. Raises struct.error for a value out of range."""
    if len(values) > _CHUNK_ELEMENTS:
        # As Python objects, all the values at once would take many times the tensor's size.
        packed = io.BytesIO()
        for start in range(0, len(values), _CHUNK_ELEMENTS):
            packed.write(pack_contents(datatype, values[start : start + _CHUNK_ELEMENTS]))
        return packed.getvalue()
    if datatype == "BYTES":
        return pack_elements(values)
    code = {"UINT64": "Q", "INT64": "q"}.get(datatype, DTYPES[datatype].char)
    return struct.pack(f"<{len(values)}{code}", *values)


def wire_parameters(options: Options) -> Parameters:
    """Return a request's own parameters, with the reserved ones that carry its options."""
    reserved: Parameters = {
        "sequence_id": options.sequence_id,
        "sequence_start": bool(options.flags & SEQUENCE_START),
        "sequence_end": bool(options.flags & SEQUENCE_END),
        "priority": options.priority,
        "timeout": options.timeout_us,
    }
    # A `generate` request may use a reserved name, which the receiver would take as an option.
    own = {key: value for key, value in (options.parameters or {}).items() if key not in reserved}
    return own | {key: value for key, value in reserved.items() if value}


def infer_request(
    model: str, version: str, inputs: Sequence[Tensor], outputs: Sequence[str], options: Options
) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model, model_version=version, id=options.id)
    for tensor in inputs:
        request.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        request.raw_input_contents.append(bytes(tensor.data))
    for name in outputs:
        request.outputs.add(name=name)
    write_parameters(request.parameters, wire_parameters(options))
    return request


def read_outputs(response: Any) -> list[Tensor]:
    """Return the tensors of a ModelInferResponse. Raises ValueError if one is malformed."""
    raw = list(response.raw_output_contents)
    if raw and len(raw) != len(response.outputs):
        raise ValueError(f"it has {len(response.outputs)} outputs, but data for {len(raw)}")
    return [
        _read_output(entry, raw[index] if raw else None)
        for index, entry in enumerate(response.outputs)
    ]


def _read_output(entry: Any, data: bytes | None) -> Tensor:
    name, datatype, shape = entry.name, entry.datatype, tuple(entry.shape)
    try:
        if datatype not in DTYPES or min(shape, default=0) < 0:
            raise ValueError("there is no such tensor")
        if data is None:
            field = CONTENTS_FIELDS.get(datatype)
            data = pack_contents(datatype, getattr(entry.contents, field)) if field else b""
        if datatype == "BYTES":
            if (count := sum(1 for _ in element_bounds(data))) != math.prod(shape):
                raise ValueError(f"it holds {count} elements")
        elif len(data) != (expected := byte_size(datatype, shape)):
            raise ValueError(f"it has {len(data)} bytes, not {expected}")
    except (ValueError, struct.error) as error:
        subject = f"output `{name[:200]}` is {describe(datatype[:40], shape[:40])}"
        raise ValueError(f"{subject}, but {error}") from None
    return Tensor(name, datatype, shape, data)

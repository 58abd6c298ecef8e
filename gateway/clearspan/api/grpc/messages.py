"""ModelInferRequest and ModelInferResponse, to and from tensors."""

import math
import struct
from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from clearspan_engines.contract.tensors import DTYPES, Tensor, pack_elements

from ..errors import malformed
from ..inference import Wish, check_layout, raw_tensor, read_wish
from ..regions import Regions

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "UINT64": "uint64_contents",
    "INT64": "int64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
_PARAMETER_FIELDS = {
    bool: "bool_param",
    int: "int64_param",
    float: "double_param",
    str: "string_param",
}
_NO_WISH = Wish()


def _tag(message: Any, field: str) -> bytes:
    return bytes([message.DESCRIPTOR.fields_by_name[field].number << 3 | 2])


_RAW_OUTPUT_TAG = _tag(service_pb2.ModelInferResponse, "raw_output_contents")
_INFER_RESPONSE_TAG = _tag(service_pb2.ModelStreamInferResponse, "infer_response")


def parse_request(data: bytes) -> Any:
    try:
        return service_pb2.ModelInferRequest.FromString(data)
    except DecodeError:
        message = f"the message of {len(data)} bytes is not a ModelInferRequest"
        raise malformed(message, "check that the client was built from Triton's .proto") from None


def read_parameters(parameters: Any) -> dict[str, Any]:
    values = {}
    for key in parameters:
        parameter = parameters[key]
        if field := parameter.WhichOneof("parameter_choice"):
            values[key] = getattr(parameter, field)
    return values


def write_parameters(target: Any, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        setattr(target[key], _PARAMETER_FIELDS[type(value)], value)


def read_inputs(request: Any, regions: Regions) -> list[Tensor]:
    raw = list(request.raw_input_contents)
    used = 0
    inputs = []
    for entry in request.inputs:
        name, datatype, shape = entry.name, entry.datatype, tuple(entry.shape)
        check_layout(name, datatype, shape)
        if entry.parameters and (window := regions.window(name, read_parameters(entry.parameters))):
            inputs.append(raw_tensor(name, datatype, shape, window.read()))
        elif not raw or (entry.HasField("contents") and entry.contents.ByteSize()):
            inputs.append(Tensor(name, datatype, shape, _typed_contents(entry)))
        elif used < len(raw):
            inputs.append(raw_tensor(name, datatype, shape, raw[used]))
            used += 1
        else:
            message = (
                f"input `{name[:200]}` has no data: raw_input_contents has only {used} entries"
            )
            raise malformed(message, "give one entry for each input, in their order")
    if used < len(raw):
        message = f"raw_input_contents has {len(raw)} entries, but {used} inputs take one"
        raise malformed(message, "give one entry for each input, in their order")
    return inputs


def _typed_contents(entry: Any) -> bytes:
    name, datatype = entry.name[:200], entry.datatype
    field = _CONTENTS.get(datatype)
    values = getattr(entry.contents, field) if field else ()
    if len(values) != (expected := math.prod(entry.shape)):
        raise malformed(
            f"input `{name}` has {len(values)} values in {field or 'its contents'}, but its shape "
            f"{list(entry.shape)} takes {expected}",
            f"fill contents.{field}, or raw_input_contents" if field else "use raw_input_contents",
            expected_elements=expected,
            actual_elements=len(values),
        )
    if datatype == "BYTES":
        return pack_elements(values)
    code = {"UINT64": "Q", "INT64": "q"}.get(datatype, DTYPES[datatype].char)
    try:
        return struct.pack(f"<{len(values)}{code}", *values)
    except struct.error:
        message = f"input `{name}` has a value that {datatype} cannot hold"
        raise malformed(
            message, "check the datatype, and that each element is in its range"
        ) from None


def read_wishes(request: Any, regions: Regions) -> dict[str, Wish]:
    return {
        output.name: read_wish(output.name, read_parameters(output.parameters), regions)
        if output.parameters
        else _NO_WISH
        for output in request.outputs
    }


def describe_outputs(
    model: str, version: str, outputs: list[Tensor], wishes: dict[str, Wish]
) -> bytes:
    """The part of a response that is the same for all with these shapes."""
    response = service_pb2.ModelInferResponse(model_name=model, model_version=version)
    for tensor in outputs:
        entry = response.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        if window := wishes.get(tensor.name, _NO_WISH).window:
            place = {
                "shared_memory_region": window.region.name,
                "shared_memory_offset": window.offset,
            }
            write_parameters(
                entry.parameters, place | {"shared_memory_byte_size": len(tensor.data)}
            )
    return bytes(response.SerializeToString())


def describe_request(id: str, parameters: Mapping[str, Any] | None) -> bytes:
    response = service_pb2.ModelInferResponse(id=id)
    write_parameters(response.parameters, parameters or {})
    return bytes(response.SerializeToString())


def raw_contents(outputs: list[Tensor], wishes: dict[str, Wish]) -> list[Any]:
    """Messages that are joined are merged, so data is appended as it is, with no copy into one."""
    parts: list[Any] = []
    for tensor in outputs:
        data = b"" if wishes and wishes[tensor.name].window else tensor.data
        parts += (_RAW_OUTPUT_TAG, _varint(len(data)), data)
    return parts


def stream_message(parts: list[Any], error_message: str = "") -> bytes:
    """A ModelStreamInferResponse around the parts of a ModelInferResponse."""
    error = b""
    if error_message:
        error = service_pb2.ModelStreamInferResponse(
            error_message=error_message
        ).SerializeToString()
    return b"".join([error, _INFER_RESPONSE_TAG, _varint(sum(map(len, parts))), *parts])


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)

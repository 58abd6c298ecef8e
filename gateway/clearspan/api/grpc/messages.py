"""ModelInferRequest and ModelInferResponse, to and from tensors."""

import math
import struct
from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from clearspan_engines.contract.tensors import Tensor

from ...kserve import CONTENTS_FIELDS, pack_contents, read_parameters, write_parameters
from ...settings import Settings
from ..errors import malformed
from ..inference import Wish, check_layout, raw_tensor, read_window, read_wish, too_many_tensors
from ..regions import Regions

_NO_WISH = Wish()


def _tag(message: Any, field: str) -> bytes:
    return bytes([message.DESCRIPTOR.fields_by_name[field].number << 3 | 2])


_PEEK_BYTES = 512
_NAME_TAGS = b"".join(
    _tag(service_pb2.ModelInferRequest, field) for field in ("model_name", "model_version", "id")
)
_RAW_OUTPUT_TAG = _tag(service_pb2.ModelInferResponse, "raw_output_contents")
_INFER_RESPONSE_TAG = _tag(service_pb2.ModelStreamInferResponse, "infer_response")


def parse_request(data: bytes) -> Any:
    try:
        return service_pb2.ModelInferRequest.FromString(data)
    except DecodeError:
        message = f"the message of {len(data)} bytes is not a ModelInferRequest"
        raise malformed(message, "check that the client was built from Triton's .proto") from None


def peek_names(data: bytes) -> tuple[str, str]:
    """The model and the request's id, with no tensor copied. Both are "" if that cannot be done.

    Libraries write fields in the order of their numbers, and these come first.
    """
    stop = 0
    while stop < _PEEK_BYTES and data[stop] in _NAME_TAGS:
        if data[stop + 1] >= 0x80:  # a length of several bytes
            return "", ""
        stop += 2 + data[stop + 1]
    names = parse_request(data[:stop])
    return names.model_name, names.id


def read_inputs(request: Any, regions: Regions, settings: Settings) -> list[Tensor]:
    entries, raw = request.inputs, request.raw_input_contents
    if max(len(entries), len(request.outputs)) > settings.max_request_tensors:
        raise too_many_tensors(settings)
    used = 0
    inputs: list[Tensor] = []
    for entry in entries:
        name, datatype, shape = entry.name, entry.datatype, tuple(entry.shape)
        check_layout(name, datatype, shape, settings.max_tensor_elements)
        if entry.parameters and (window := regions.window(name, read_parameters(entry.parameters))):
            inputs.append(raw_tensor(name, datatype, shape, read_window(window, inputs, settings)))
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
    field = CONTENTS_FIELDS.get(datatype)
    values = getattr(entry.contents, field) if field else ()
    if len(values) != (expected := math.prod(entry.shape)):
        raise malformed(
            f"input `{name}` has {len(values)} values in {field or 'its contents'}, but its shape "
            f"{list(entry.shape)} takes {expected}",
            f"fill contents.{field}, or raw_input_contents" if field else "use raw_input_contents",
            expected_elements=expected,
            actual_elements=len(values),
        )
    try:
        return pack_contents(datatype, values)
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

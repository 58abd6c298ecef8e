"""ModelInferRequest and ModelInferResponse, to and from tensors.

Protobuf merges messages that are concatenated. So a response is built as a list of separately
encoded parts, and tensor data is never copied into a message object.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from tritonclient.grpc import service_pb2

from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.tensors import Shape, Tensor

from ...kserve import read_parameters, write_parameters
from ...settings import Settings
from ...transport.grpc.reader import Message
from ...transport.refusals import malformed
from ..compression import decompress, peek
from ..inference import (
    AS_IS,
    MANY_TENSORS,
    RequestedOutput,
    check_layout,
    raw_tensor,
    read_requested_output,
    read_slice,
    too_many_tensors,
)
from ..offload import INLINE_BYTES, compute, leave_loop, unwrap
from ..shared_memory import SharedMemoryRegions
from .contents import parse, typed_contents
from .large_requests import TensorContents, shrink


def _tag(message: Any, field: str) -> bytes:
    return bytes([message.DESCRIPTOR.fields_by_name[field].number << 3 | 2])


NAMES_BYTES = 4 << 10  # `leading_names` looks this far into a message.
_MAX_SPLIT_FIELDS = 1024
(_MODEL_TAG,) = _tag(service_pb2.ModelInferRequest, "model_name")
(_ID_TAG,) = _tag(service_pb2.ModelInferRequest, "id")
(_RAW_INPUT_TAG,) = _tag(service_pb2.ModelInferRequest, "raw_input_contents")
_RAW_OUTPUT_TAG = _tag(service_pb2.ModelInferResponse, "raw_output_contents")
_INFER_RESPONSE_TAG = _tag(service_pb2.ModelStreamInferResponse, "infer_response")


def unpacked(message: Message, settings: Settings) -> bytes | memoryview:
    """Return a message's bytes, decompressed if need be. Raises Fault."""
    if not message.is_compressed:
        return message.data
    limit = settings.max_request_bytes
    return decompress(message.data, "the message", "--max-request-bytes", limit)


def leading_names(beginning: Message) -> tuple[str, str]:
    """Find the model and id of a request that is still arriving. Encoders write them first."""
    start = bytes(beginning.data[:NAMES_BYTES])
    data = peek(start, NAMES_BYTES) if beginning.is_compressed else start
    texts = {tag: str(data[start:stop], errors="replace") for tag, _, start, stop in _fields(data)}
    return texts.get(_MODEL_TAG, ""), texts.get(_ID_TAG, "")


def parse_request(data: bytes | memoryview, settings: Settings) -> tuple[Any, TensorContents]:
    """Return the message and its tensor data. Large raw contents are views of `data`."""
    if len(data) <= INLINE_BYTES:
        request = parse(service_pb2.ModelInferRequest, data)
        return request, TensorContents(request.raw_input_contents)
    if split := split_raw_contents(data):
        head, contents = split[0], TensorContents(split[1])
        if len(contents.raw) > MANY_TENSORS:
            leave_loop()
    else:
        head, contents = compute(len(data), shrink, data, settings.max_request_tensors)
    return parse(service_pb2.ModelInferRequest, head), contents


def split_raw_contents(data: bytes | memoryview) -> tuple[bytes, list[memoryview]] | None:
    """Split the raw contents from the rest. Returns None if the rest is large or unusual."""
    view, stop = memoryview(data), 0
    head: list[memoryview] = []
    raw: list[memoryview] = []
    for tag, position, start, stop in _fields(data):
        if tag == _RAW_INPUT_TAG:
            raw.append(view[start:stop])
        else:
            head.append(view[position:stop])
    if stop < len(data) or sum(map(len, head)) > INLINE_BYTES:
        return None
    return b"".join(head), raw


def _fields(data: bytes | memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field's tag, position and value's bounds, until one is cut short or unusual."""
    position = 0
    for _ in range(_MAX_SPLIT_FIELDS):
        # Every field of this message has a tag of one byte, and then a length.
        if position >= len(data) or data[position] & 0x87 != 2:
            return
        length = 0
        for index, byte in enumerate(data[position + 1 : position + 6]):
            length |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                break
        else:
            return
        start = position + index + 2
        if start + length > len(data):
            return
        yield data[position], position, start, start + length
        position = start + length


def read_inputs(
    request: Any, contents: TensorContents, regions: SharedMemoryRegions, settings: Settings
) -> list[Tensor]:
    """Collect each input's data from shared memory, or typed or raw contents. Raises Fault."""
    if contents.refusal is not None:
        raise Fault(contents.refusal)
    entries, raw, typed = request.inputs, contents.raw, contents.typed
    if max(len(entries), len(request.outputs)) > settings.max_request_tensors:
        raise too_many_tensors(settings.max_request_tensors)
    used = 0
    inputs: list[Tensor] = []
    # A slice of a repeated field is a list, which takes half as long to iterate over.
    for entry in entries[:]:
        name, datatype, shape = entry.name, entry.datatype, tuple(entry.shape[:])
        check_layout(name[:200], datatype, shape, settings.max_tensor_elements)
        if entry.parameters and (
            shm := regions.find_slice(name, read_parameters(entry.parameters))
        ):
            inputs.append(raw_tensor(name, datatype, shape, read_slice(shm, inputs, settings)))
        elif typed and len(inputs) in typed:
            inputs.append(Tensor(name, datatype, shape, unwrap(typed[len(inputs)])))
        elif not raw or (entry.HasField("contents") and entry.contents.ByteSize()):
            inputs.append(Tensor(name, datatype, shape, typed_contents(entry)))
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


def read_requested_outputs(
    request: Any, regions: SharedMemoryRegions
) -> dict[str, RequestedOutput]:
    return {
        output.name: read_requested_output(output.name, read_parameters(output.parameters), regions)
        if output.parameters
        else AS_IS
        for output in request.outputs
    }


def encode_metadata(
    model: str, version: str, outputs: list[Tensor], requested: dict[str, RequestedOutput]
) -> bytes:
    """Encode all of a response but its id, its parameters and its data."""
    head = _describe_layout(model, version, tuple([(t.name, t.datatype, t.shape) for t in outputs]))
    if not (requested and any(wanted.shared_memory for wanted in requested.values())):
        return head
    response = service_pb2.ModelInferResponse.FromString(head)
    for tensor, entry in zip(outputs, response.outputs, strict=True):
        if shm := requested.get(tensor.name, AS_IS).shared_memory:
            place = {
                "shared_memory_region": shm.region.name,
                "shared_memory_offset": shm.offset,
                "shared_memory_byte_size": len(tensor.data),
            }
            write_parameters(entry.parameters, place)
    return bytes(response.SerializeToString())


@lru_cache(maxsize=1024)
def _describe_layout(model: str, version: str, layout: tuple[tuple[str, str, Shape], ...]) -> bytes:
    response = service_pb2.ModelInferResponse(model_name=model, model_version=version)
    for name, datatype, shape in layout:
        response.outputs.add(name=name, datatype=datatype, shape=shape)
    return bytes(response.SerializeToString())


def encode_parameters(id: str, parameters: Mapping[str, Any] | None) -> bytes:
    """Encode the part of a response that holds its id and its parameters."""
    response = service_pb2.ModelInferResponse(id=id)
    write_parameters(response.parameters, parameters or {})
    return bytes(response.SerializeToString())


def raw_contents(outputs: list[Tensor], requested: dict[str, RequestedOutput]) -> list[Any]:
    """Return the parts that encode raw_output_contents, without copying the data."""
    parts: list[Any] = []
    for tensor in outputs:
        data = b"" if requested and requested[tensor.name].shared_memory else tensor.data
        parts += (_RAW_OUTPUT_TAG, _varint(len(data)), data)
    return parts


def stream_parts(parts: list[Any], error_message: str = "") -> list[Any]:
    """Wrap the parts of a ModelInferResponse in a ModelStreamInferResponse."""
    error = b""
    if error_message:
        response = service_pb2.ModelStreamInferResponse(error_message=error_message)
        error = response.SerializeToString()
    return [error + _INFER_RESPONSE_TAG + _varint(sum(map(len, parts))), *parts]


def _varint(number: int) -> bytes:
    if number <= 0x7F:
        return number.to_bytes()
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)

"""The bodies of POST /v2/models/NAME/infer: JSON, then any binary tensors."""

import math
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from clearspan_engines.findings.catalogue.requests import INPUT_MISMATCH
from clearspan_engines.findings.catalogue.tensors import BYTE_SIZE_MISMATCH
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Parameters
from clearspan_engines.protocol.signature import Signature, TensorSpec
from clearspan_engines.protocol.structs import plain_writes
from clearspan_engines.protocol.tensors import ITEM_BYTES, Shape, Tensor, pack_elements

from ...settings import Settings
from ...transport.refusals import malformed
from ..inference import (
    AS_IS,
    MANY_TENSORS,
    RequestedOutput,
    check_layout,
    check_value_count,
    raw_tensor,
    read_flag,
    read_requested_output,
    read_slice,
    too_many_tensors,
)
from ..json_codec.documents import decode_document
from ..json_codec.structure import count_values
from ..json_codec.tensors import decode_data, encode_data
from ..offload import INLINE_BYTES, catch_fault, compute, leave_loop, unwrap
from ..shared_memory import SharedMemoryRegions

HEADER_LENGTH = b"inference-header-content-length"
_BINARY_OUTPUT = "binary_data_output"
_NO_DATA = Raw()
_NO_TAIL = memoryview(b"")


class InputEntry(Struct, gc=False):
    """One of the `inputs` of a request."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Raw = _NO_DATA
    parameters: dict[str, Any] | None = None


class RequestedEntry(Struct, gc=False):
    """One of the `outputs` that a request asks for."""

    name: str
    parameters: dict[str, Any] | None = None


class InferHead(Struct, gc=False):
    """The JSON part of a request, in which each input's data is still text."""

    inputs: list[InputEntry]
    id: str | None = None
    outputs: list[RequestedEntry] | None = None
    parameters: dict[str, Any] | None = None


class _PackedHead(InferHead, gc=False):
    """A large head, in which the JSON data of each input has been packed already."""

    # An input that could not be packed has its finding here. `read_request` raises it on reaching
    # that input, so a large request gets the same first error as a small one.
    packed: list[bytes | Finding] = []


class _InputOutline(Struct, gc=False, omit_defaults=True):
    name: str
    datatype: str
    shape: Raw
    data: Raw = _NO_DATA
    parameters: Raw = _NO_DATA


class _Outline(Struct, gc=False, omit_defaults=True):
    """A head whose parts are still text, so that they can be counted before they are built."""

    inputs: list[_InputOutline]
    id: str | None = None
    outputs: Raw = _NO_DATA
    parameters: Raw = _NO_DATA


class DecodedRequest(Struct, gc=False):
    """The body of an HTTP inference request, in any of the formats.

    `binary_outputs` is the default for the outputs that do not say how they are wanted.
    `json_inputs` names the inputs whose data was JSON, but only if the JSON was large.
    """

    inputs: list[Tensor]
    parameters: dict[str, Any]
    requested: dict[str, RequestedOutput]
    binary_outputs: bool
    json_inputs: tuple[str, ...] = ()


@plain_writes
class OutputEntry(Struct, gc=False, omit_defaults=True):
    """One of the `outputs` of a response."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Raw | None = None
    parameters: dict[str, int] | None = None


@plain_writes
class InferReply(Struct, gc=False, omit_defaults=True):
    """The JSON part of a response."""

    model_name: str
    model_version: str
    id: str = ""
    parameters: Parameters | None = None
    outputs: list[OutputEntry] | None = None


# The decoder is not strict, so that `1.0` is accepted as a size.
_decode_head = msgspec.json.Decoder(InferHead, strict=False).decode
_decode_outline = msgspec.json.Decoder(_Outline).decode


def split_body(
    body: bytes, header_length: bytes | None, settings: Settings
) -> tuple[InferHead | None, memoryview]:
    """Return the decoded JSON head and the binary tail. A raw binary request has no head."""
    if header_length is None:
        if len(body) > INLINE_BYTES:
            return _read_large_head(body, settings), _NO_TAIL
        return decode_document(body, _decode_head, settings.max_json_depth), _NO_TAIL
    text = header_length.strip()
    if not text.isdigit() or len(text) > 18 or int(text) > len(body):
        raise malformed(
            f"Inference-Header-Content-Length is `{text[:40].decode(errors='replace')}`, but must "
            f"be a number from 0 to the body's {len(body)} bytes",
            "set it to the length of the JSON that comes before the binary tensors",
        )
    view, length = memoryview(body), int(text)
    if length > INLINE_BYTES:
        return _read_large_head(view[:length], settings), view[length:]
    head = decode_document(body[:length], _decode_head, settings.max_json_depth) if length else None
    return head, view[length:]


def _read_large_head(text: bytes | memoryview, settings: Settings) -> InferHead:
    limits = settings.max_json_depth, settings.max_request_tensors, settings.max_tensor_elements
    return compute(len(text), _pack_head, text, *limits)


def _pack_head(
    text: bytes | memoryview, max_depth: int, max_tensors: int, max_elements: int
) -> _PackedHead:
    """Decode a large head and pack its tensors. This may run in a helper process."""

    def decode(document: bytes) -> InferHead:
        outline = _decode_outline(document)
        _check_outline(outline, max_tensors)
        return _build_head(outline)

    def pack(entry: InputEntry) -> bytes:
        count = check_layout(entry.name[:200], entry.datatype, entry.shape, max_elements)
        return decode_data(entry.name, entry.datatype, entry.data, entry.shape, count)

    head = decode_document(bytes(text), decode, max_depth)
    packed = [catch_fault(pack, entry) for entry in head.inputs]
    for entry in head.inputs:
        entry.data = _NO_DATA
    return _PackedHead(head.inputs, head.id, head.outputs, head.parameters, packed)


def _check_outline(outline: _Outline, max_tensors: int) -> None:
    if len(outline.inputs) > max_tensors:
        raise too_many_tensors(max_tensors)
    parts = [part for entry in outline.inputs for part in (entry.shape, entry.parameters)]
    check_value_count(count_values(b" ".join([*parts, outline.outputs, outline.parameters])))


def _build_head(outline: _Outline) -> InferHead:
    """Decode the rest of a head, without a second pass over the text of its tensors."""
    bare_inputs = [replace(entry, data=_NO_DATA) for entry in outline.inputs]
    head = _decode_head(msgspec.json.encode(replace(outline, inputs=bare_inputs)))
    for entry, outlined in zip(head.inputs, outline.inputs, strict=True):
        entry.data = outlined.data
    return head


def read_request(
    head: InferHead, tail: memoryview, regions: SharedMemoryRegions, settings: Settings
) -> DecodedRequest:
    """Collect each input's data from the JSON, the tail or shared memory. Raises Fault."""
    most = settings.max_request_tensors
    if len(head.inputs) > most or (head.outputs and len(head.outputs) > most):
        raise too_many_tensors(most)
    if len(head.inputs) > MANY_TENSORS and len(tail) > INLINE_BYTES:
        leave_loop()
    inputs: list[Tensor] = []
    json_inputs: tuple[str, ...] = ()
    for entry in head.inputs:
        name, datatype, shape = entry.name, entry.datatype, entry.shape
        count = check_layout(name[:200], datatype, shape, settings.max_tensor_elements)
        parameters = entry.parameters
        if parameters and "binary_data_size" in parameters:
            size = parameters["binary_data_size"]
            if type(size) is not int or not 0 <= size <= len(tail):
                raise _wrong_binary_size(name, size, len(tail))
            inputs.append(raw_tensor(name, datatype, shape, tail[:size]))
            tail = tail[size:]
        elif parameters and (shm := regions.find_slice(name, parameters)):
            inputs.append(raw_tensor(name, datatype, shape, read_slice(shm, inputs, settings)))
        elif type(head) is _PackedHead:
            inputs.append(Tensor(name, datatype, shape, unwrap(head.packed[len(inputs)])))
            json_inputs += (name,)
        else:
            data = decode_data(name, datatype, entry.data, shape, count)
            inputs.append(Tensor(name, datatype, shape, data))
    if tail:
        message = f"{len(tail)} bytes of the body belong to no input"
        raise malformed(message, "check each binary_data_size and Inference-Header-Content-Length")
    requested = {}
    for output in head.outputs or ():
        given = output.parameters
        requested[output.name] = (
            read_requested_output(output.name, given, regions) if given else AS_IS
        )
    parameters = head.parameters or {}
    binary = _BINARY_OUTPUT in parameters and read_flag(_BINARY_OUTPUT, parameters[_BINARY_OUTPUT])
    return DecodedRequest(inputs, parameters, requested, binary, json_inputs)


def _wrong_binary_size(name: str, declared: Any, left: int) -> Fault:
    return Fault(
        BYTE_SIZE_MISMATCH(
            f"input `{name[:200]}` has the binary_data_size {declared!r:.40}, but the client sent "
            f"{left} bytes for it",
            "binary tensors follow the JSON, whose length is in Inference-Header-Content-Length",
            expected_bytes=declared if type(declared) is int else None,
            actual_bytes=left,
        )
    )


def one_row_shape(signature: Signature, spec: TensorSpec) -> Shape:
    """Return an input's declared shape, with a batch size of 1 if the model batches."""
    return (1, *spec.shape[1:]) if signature.max_batch_size else spec.shape


def read_raw_request(signature: Signature, body: memoryview) -> DecodedRequest:
    """Take the body as the model's one input, whose size gives the one free dimension."""

    def refusal(problem: str) -> Fault:
        message = f"model `{signature.model}` cannot take a raw binary request: {problem}"
        hint = "describe the tensors in a JSON header"
        return Fault(INPUT_MISMATCH(message, hint, model=signature.model))

    if len(signature.inputs) != 1:
        raise refusal(f"it has {len(signature.inputs)} inputs, not one")
    (spec,) = signature.inputs.values()
    pattern = one_row_shape(signature, spec)
    data: bytes | memoryview = body
    if spec.datatype == "BYTES":
        # A raw request has no JSON, so `body.obj` is the same bytes. Unlike a view, they can be
        # copied with the GIL released.
        data, free = pack_elements([body.obj]), 1
        if abs(math.prod(pattern)) != 1:
            raise refusal(f"its input is {spec}, not a single element")
    elif pattern.count(-1) > 1:
        raise refusal(f"its input is {spec}, with more than one free dimension")
    else:
        free = len(body) // max(1, abs(math.prod(pattern)) * ITEM_BYTES[spec.datatype])
    shape = tuple(free if size == -1 else size for size in pattern)
    return DecodedRequest([Tensor(spec.name, spec.datatype, shape, data)], {}, {}, True)


def write_response(
    reply: InferReply,
    outputs: list[Tensor],
    requested: dict[str, RequestedOutput],
    binary_outputs: bool,
) -> list[bytes | memoryview]:
    """Encode the JSON, followed by the binary tensors if there are any."""
    entries = reply.outputs = []
    parts: list[bytes | memoryview] = [b""]
    # Once the JSON grows large, the remaining tensors are left for another thread to encode.
    deferred, json_size = [], 0
    for tensor in outputs:
        entry = OutputEntry(tensor.name, tensor.datatype, tensor.shape)
        wanted = requested.get(tensor.name, AS_IS)
        if wanted.shared_memory is not None:
            pass  # Triton's C++ client takes any `parameters` to mean that binary data follows.
        elif binary_outputs if wanted.binary is None else wanted.binary:
            entry.parameters = {"binary_data_size": len(tensor.data)}
            parts.append(tensor.data)
        elif (json_size := json_size + len(tensor.data)) <= INLINE_BYTES:
            entry.data = Raw(encode_data(tensor, reply.model_name))
        else:
            deferred.append((entry, tensor))
        entries.append(entry)
    if deferred:
        parts[0] = compute(json_size, _encode_reply, reply, deferred)
    else:
        parts[0] = msgspec.json.encode(reply)
    return parts


def json_outputs(
    outputs: list[Tensor], requested: dict[str, RequestedOutput], binary_outputs: bool
) -> list[Tensor]:
    """Pick the outputs whose data `write_response` encodes as JSON."""

    def is_json(wanted: RequestedOutput) -> bool:
        is_binary = binary_outputs if wanted.binary is None else wanted.binary
        return wanted.shared_memory is None and not is_binary

    return [tensor for tensor in outputs if is_json(requested.get(tensor.name, AS_IS))]


def _encode_reply(reply: InferReply, as_json: list[tuple[OutputEntry, Tensor]]) -> bytes:
    for entry, tensor in as_json:
        entry.data = Raw(encode_data(tensor, reply.model_name))
    return msgspec.json.encode(reply)

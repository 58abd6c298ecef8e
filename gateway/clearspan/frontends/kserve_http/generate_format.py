"""The bodies of `generate` and `generate_stream`: one JSON field for each tensor."""

import math
from typing import Any

import msgspec

from clearspan_engines.findings.catalogue.requests import UNKNOWN_TENSOR
from clearspan_engines.findings.finding import Fault, Finding, name_list, near_match
from clearspan_engines.protocol.frames import Options
from clearspan_engines.protocol.signature import Signature, TensorSpec, fits
from clearspan_engines.protocol.tensors import Shape, Tensor, pack_elements

from ...models.sequence_inputs import sequence_hint
from ...transport.refusals import malformed
from ..inference import SEQUENCE_PARAMETERS, check_parameter, read_options
from ..json_codec.documents import compact, is_raw_object, read_fields, read_nested_fields
from ..json_codec.structure import leading_shape
from ..json_codec.tensors import encode_data, pack_text, pack_values
from ..offload import catch_fault
from .infer_format import DecodedRequest, one_row_shape


def read_body(
    body: bytes, model: Signature | Finding, max_depth: int
) -> tuple[str, DecodedRequest | Finding]:
    """Return the request's id, and the request or its refusal.

    `model` is a finding if the model was not found. Refusals are returned and not raised, so that
    the caller can first put the id in the trace.
    """
    fields = read_fields(body, max_depth)
    request_id = fields.get("id") or ""
    if not isinstance(request_id, (str, int)):
        raise malformed("`id` is not a string", "send it as one")
    if isinstance(model, Finding):
        return str(request_id), model
    return str(request_id), catch_fault(read_request, model, fields)


def read_request(signature: Signature, fields: dict[str, Any]) -> DecodedRequest:
    """Make an input of each field that names one, at the top level or under `parameters`."""
    if "id" not in signature.inputs:
        fields.pop("id", None)  # This is the request's id, not a parameter.
    if "parameters" not in signature.inputs:
        nested = fields.pop("parameters", None) or {}
        if is_raw_object(nested):
            nested = read_nested_fields(nested)
        if not isinstance(nested, dict):
            raise malformed("`parameters` is not an object", 'write it as {"name": value}')
        fields = nested | fields
    inputs = [
        _tensor(signature, signature.inputs[name], value)
        for name, value in fields.items()
        if name in signature.inputs and value is not None
    ]
    parameters = {k: v for k, v in fields.items() if k not in signature.inputs}
    for name, value in parameters.items():
        # No parameter holds a list or an object, so this was meant as an input.
        if isinstance(value, (list, dict, msgspec.Raw)):
            raise _unknown_input(signature, name, [n for n in signature.inputs if n not in fields])
    return DecodedRequest(inputs, parameters, {}, False)


def read_generate_options(id: str, parameters: dict[str, Any]) -> Options:
    """Read the options. As in Triton, `timeout` and `priority` go to the model here."""
    options = read_options(id, {k: v for k, v in parameters.items() if k in SEQUENCE_PARAMETERS})
    options.parameters = {k: check_parameter(k, v) for k, v in parameters.items() if v is not None}
    return options


def _unknown_input(signature: Signature, name: str, unsent: list[str]) -> Fault:
    required = [each for each in unsent if not signature.inputs[each].optional]
    meant = near_match(name, unsent) or (required[0] if len(required) == 1 else None)
    hint = f"did you mean `{meant}`?" if meant else "send it as JSON in a string"
    if control := sequence_hint(signature, name, near_match(name, unsent)):
        hint, meant = control, None
    return Fault(
        UNKNOWN_TENSOR(
            f"`{name[:200]}` is not an input of model `{signature.model}`, whose inputs are "
            f"{name_list(signature.inputs)}, and a parameter cannot be a list or an object",
            hint,
            model=signature.model,
            requested=name,
            near_match=meant,
        )
    )


def _tensor(signature: Signature, spec: TensorSpec, value: Any) -> Tensor:
    """Pack a field's value, in the shape that it was written in if the model takes that."""
    if type(value) is msgspec.Raw:
        data, count, written = _pack_raw(spec, value)
    else:
        # An object is passed as its JSON text, which is how vLLM takes `sampling_parameters`.
        if spec.datatype == "BYTES" and isinstance(value, dict):
            value = msgspec.json.encode(value).decode()
        data, count = pack_values(spec.name, spec.datatype, value)
        written = _nesting(value)
    pattern = one_row_shape(signature, spec)
    if math.prod(written) == count:
        for shape in (written, (1, *written)):
            if fits(shape, pattern) or (shape is written and fits(shape, spec.shape)):
                return Tensor(spec.name, spec.datatype, shape, data)
    shape = _fill(pattern, count)
    if math.prod(shape) != count:
        raise malformed(
            f"`{spec.name}` has {count} values, which do not fill {spec} of model "
            f"`{signature.model}`",
            "give as many values as the input's dims take",
            model=signature.model,
            tensor=spec.name,
        )
    return Tensor(spec.name, spec.datatype, shape, data)


def _pack_raw(spec: TensorSpec, value: msgspec.Raw) -> tuple[bytes, int, Shape]:
    """Pack a field that is still JSON text. Returns its bytes, element count and nesting."""
    if spec.datatype == "BYTES" and is_raw_object(value):
        return pack_elements([compact(value)]), 1, ()
    written = leading_shape(bytes(value))
    return *pack_text(spec.name, spec.datatype, value), written


def _nesting(value: Any) -> Shape:
    shape = []
    while isinstance(value, list):
        shape.append(len(value))
        value = value[0] if value else None
    return tuple(shape)


def _fill(pattern: Shape, count: int) -> Shape:
    """Shape `count` elements. The last free dimension takes what is left, and others are 1."""
    shape = [abs(size) for size in pattern]
    if -1 in pattern:
        last_free = len(pattern) - 1 - pattern[::-1].index(-1)
        shape[last_free] = count // max(1, math.prod(shape))
    return tuple(shape)


def write_response(envelope: dict[str, Any], outputs: list[Tensor]) -> bytes:
    """Add a field for each output to `envelope`, and encode it. One element is a scalar."""
    model = envelope["model_name"]
    for tensor in outputs:
        text = encode_data(tensor, model)
        envelope[tensor.name] = msgspec.Raw(text[1:-1] if math.prod(tensor.shape) == 1 else text)
    return msgspec.json.encode(envelope)


def write_event(envelope: dict[str, Any], outputs: list[Tensor]) -> bytes:
    return event(write_response(envelope, outputs))


def event(document: bytes) -> bytes:
    """Wrap a JSON document as a server-sent event."""
    return b"data: %b\n\n" % document

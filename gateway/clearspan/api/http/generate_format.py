"""The bodies of `generate` and `generate_stream`: one JSON field for each tensor."""

import math
from typing import Any

import msgspec

from clearspan_engines.contract.catalogue.requests import UNKNOWN_TENSOR
from clearspan_engines.contract.findings import Fault, name_list, near_match
from clearspan_engines.contract.frames import Options
from clearspan_engines.contract.signature import Signature, TensorSpec, fits
from clearspan_engines.contract.tensors import Shape, Tensor

from ..errors import malformed
from ..inference import SEQUENCE_PARAMETERS, check_parameter, read_options
from .infer_format import Decoded
from .json_tensors import decode_document, encode_data, pack_values

_decoder = msgspec.json.Decoder(dict[str, Any])
_encode = msgspec.json.Encoder().encode


def read_fields(body: bytes, max_depth: int) -> dict[str, Any]:
    return decode_document(body, _decoder, max_depth)


def read_request(signature: Signature, fields: dict[str, Any]) -> Decoded:
    """A field, at the top or under `parameters`, is an input if the model has one of that name."""
    if "id" not in signature.inputs:
        fields.pop("id", None)  # the request's own
    if "parameters" not in signature.inputs:
        nested = fields.pop("parameters", None) or {}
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
        if isinstance(value, (list, dict)):
            raise _unknown_input(signature, name, [n for n in signature.inputs if n not in fields])
    return Decoded(inputs, parameters, {}, False)


def read_generate_options(id: str, parameters: dict[str, Any]) -> Options:
    """As in Triton, no name is reserved here, so a `timeout` or a `priority` is the model's own."""
    options = read_options(id, {k: v for k, v in parameters.items() if k in SEQUENCE_PARAMETERS})
    options.parameters = {k: check_parameter(k, v) for k, v in parameters.items() if v is not None}
    return options


def _unknown_input(signature: Signature, name: str, unsent: list[str]) -> Fault:
    required = [each for each in unsent if not signature.inputs[each].optional]
    meant = near_match(name, unsent) or (required[0] if len(required) == 1 else None)
    return Fault(
        UNKNOWN_TENSOR(
            f"`{name[:200]}` is not an input of model `{signature.model}`, whose inputs are "
            f"{name_list(signature.inputs)}, and a parameter cannot be a list or an object",
            f"did you mean `{meant}`?" if meant else "send it as JSON in a string",
            model=signature.model,
            requested=name,
            near_match=meant,
        )
    )


def _tensor(signature: Signature, spec: TensorSpec, value: Any) -> Tensor:
    if spec.datatype == "BYTES" and isinstance(value, dict):  # such as vLLM's sampling_parameters
        value = _encode(value).decode()
    data, count = pack_values(spec.name, spec.datatype, value)
    pattern = (1, *spec.shape[1:]) if signature.max_batch_size else spec.shape
    written = _nesting(value)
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


def _nesting(value: Any) -> Shape:
    shape = []
    while isinstance(value, list):
        shape.append(len(value))
        value = value[0] if value else None
    return tuple(shape)


def _fill(pattern: Shape, count: int) -> Shape:
    """The last free dimension takes what the fixed ones leave, and any others are 1."""
    shape = [abs(size) for size in pattern]
    if -1 in pattern:
        last_free = len(pattern) - 1 - pattern[::-1].index(-1)
        shape[last_free] = count // max(1, math.prod(shape))
    return tuple(shape)


def write_response(envelope: dict[str, Any], outputs: list[Tensor]) -> bytes:
    model = envelope["model_name"]
    for tensor in outputs:
        text = encode_data(tensor, model)
        envelope[tensor.name] = msgspec.Raw(text[1:-1] if math.prod(tensor.shape) == 1 else text)
    return _encode(envelope)

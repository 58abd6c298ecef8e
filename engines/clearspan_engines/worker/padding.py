"""Pads the requests of a batch to one shape, and cuts their outputs back.

An engine calls `pad_inputs` for the calls that it runs together, and the responder calls
`trim_outputs` on every response. So the gateway, the output checks and the detectors only ever see
a request's own shapes. Padding goes at the end of each variable dimension.
"""

from collections.abc import Sequence

import numpy as np

from ..findings.catalogue.tensors import TRIM_FAILED
from ..findings.finding import Fault
from ..protocol.signature import Signature, TensorSpec, fits, recast
from ..protocol.tensors import Array, Shape
from .state import NamedArray, WorkerCall, WorkerState

# This is the size of one of an input's variable dimensions, before padding and after it.
_Length = tuple[int, int]


def pad_inputs(
    signature: Signature, calls: Sequence[WorkerCall], inputs: Sequence[dict[str, Array]]
) -> list[dict[str, Array]]:
    """Return each call's inputs, with those of CLEARSPAN_PAD as large as the batch's largest.

    `inputs` are the results of `take_inputs`, and are left as they are.
    """
    largest: dict[str, Shape] = {}
    for call in calls:
        for tensor in call.inputs:
            if tensor.name in signature.pad_values:
                so_far = largest.get(tensor.name, tensor.shape)
                largest[tensor.name] = tuple(map(max, so_far, tensor.shape))
    for call in calls:
        call.padded_shapes = largest
    return [
        {
            name: _pad(array, signature, name, largest[name]) if name in largest else array
            for name, array in arrays.items()
        }
        for arrays in inputs
    ]


def trim_outputs(
    state: WorkerState, call: WorkerCall, outputs: Sequence[NamedArray]
) -> list[NamedArray]:
    """Cut the outputs of CLEARSPAN_TRIM to the call's own lengths. Raises Fault."""
    trimmed = []
    for output in outputs:
        is_wanted = not call.requested_outputs or output.label in call.requested_outputs
        if is_wanted and output.label in state.signature.trims:
            index = trim_index(state, call, output.label, output.array.shape)
            if index:  # Indexing an array of no dimensions would make it a scalar.
                output = NamedArray(output.label, output.array[tuple(index)], output.made_at)
        trimmed.append(output)
    return trimmed


def trim_index(
    state: WorkerState, call: WorkerCall, name: str, shape: Shape, *, may_be_cut: bool = True
) -> list[slice]:
    """Return the part of each axis of an output that is the call's own.

    Raises Fault if the call was padded, and the output's shape does not show where the padding is.
    `may_be_cut` allows for a model that has removed the padding itself.
    """
    signature, index = state.signature, [slice(None)] * len(shape)
    lengths = _lengths(signature, call, name)
    known = [length for length in lengths if length is not None]
    axes = _variable_axes(signature.outputs[name], shape)
    if axes is None:
        if any(own != padded for own, padded in known):
            raise _cannot_trim(signature, name, shape, known)
        return index
    if known and len(lengths) == 1 and len(axes) > 1:
        axes = _guess_axes(shape, axes, known[0], state.untrimmed_axes.setdefault(name, set()))
        lengths *= len(axes)
    for axis, length in zip(axes, lengths, strict=False):
        if length is None:
            continue
        own, padded = length
        if own < padded and shape[axis] < padded and not (may_be_cut and shape[axis] == own):
            raise _cannot_trim(signature, name, shape, known)
        index[axis] = slice(own)
    return index


def _guess_axes(shape: Shape, axes: list[int], length: _Length, ruled_out: set[int]) -> list[int]:
    """Tell by their sizes which axes of an output are the length, since the config does not say.

    An axis of another size is added to `ruled_out`, so that it is not cut later, when the padded
    length happens to equal it.
    """
    own, padded = length
    matching = [axis for axis in axes if shape[axis] in (own, padded)]
    if not matching:
        return axes[:1]
    ruled_out.update(axis for axis in axes if axis not in matching)
    likely = [axis for axis in matching if axis not in ruled_out] or matching
    return [axis for axis in likely if shape[axis] == padded] or likely


def _pad(array: Array, signature: Signature, name: str, largest: Shape) -> Array:
    spec, value = signature.inputs[name], signature.pad_values[name]
    if spec.reshape is not None:
        largest = recast(largest, spec.shape, spec.reshape)
    if array.shape[1:] == largest[1:]:
        return array
    padded = np.empty((len(array), *largest[1:]), array.dtype)
    padded.fill(value if spec.datatype == "BYTES" else np.frombuffer(value, array.dtype)[0])
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _lengths(signature: Signature, call: WorkerCall, output: str) -> list[_Length | None]:
    """Return the lengths that an output follows, with None for those of an absent input."""
    shapes = {tensor.name: tensor.shape for tensor in call.inputs}
    lengths: list[_Length | None] = []
    for source in signature.trims[output]:
        if source not in shapes:
            lengths += [None] * signature.inputs[source].shape[1:].count(-1)
            continue
        own = shapes[source]
        padded = (call.padded_shapes or shapes).get(source, own)
        axes = _variable_axes(signature.inputs[source], own, as_sent=True) or ()
        lengths += [(own[axis], padded[axis]) for axis in axes]
    return lengths


def _variable_axes(spec: TensorSpec, shape: Shape, *, as_sent: bool = False) -> list[int] | None:
    """Return the variable axes after the batch's, or None if the shape has another rank."""
    pattern = spec.shape
    if not as_sent and spec.reshape is not None and fits(shape, spec.reshape):
        pattern = spec.reshape
    if len(pattern) != len(shape):
        return None
    return [axis for axis, size in enumerate(pattern) if axis and size == -1]


def _cannot_trim(signature: Signature, name: str, shape: Shape, lengths: list[_Length]) -> Fault:
    own, padded = (" x ".join(map(str, sizes)) for sizes in zip(*lengths, strict=True))
    spec = signature.outputs[name]
    return Fault(
        TRIM_FAILED(
            f"output `{name}` of model `{signature.model}` has shape {list(shape)}, which cannot "
            f"be cut back to the length {own} of `{signature.trims[name][0]}`: that was padded to "
            f"{padded}",
            f"make the output {spec}, with a position for each of the input's; if its length is "
            "another, take it out of CLEARSPAN_TRIM, and return that length as a further output",
            model=signature.model,
            version=signature.version,
            tensor=name,
            actual_shape=shape,
            declared_at=spec.where,
        )
    )

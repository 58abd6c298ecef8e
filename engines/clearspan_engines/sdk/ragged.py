"""Triton's ragged batching: flattened inputs, `batch_input` and `batch_output`.

The elements of a ragged input are laid end to end, request after request, in one dimension. A
`batch_input` is a further tensor that tells the model where each request's lie. A `batch_output` is
an output in that same layout, which is shared out by the shapes of an input.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..findings.catalogue.tensors import SHAPE_MISMATCH
from ..findings.finding import Fault
from ..protocol.signature import Signature
from ..protocol.tensors import DTYPES, Array, Shape


def _item_shapes(shapes: Sequence[Shape]) -> Array:
    return np.repeat([shape[1:] for shape in shapes], [shape[0] for shape in shapes], axis=0)


# Each kind is a function of the source input's shape in each request. Counts include all its rows.
_KINDS: dict[str, Callable[[Sequence[Shape]], Any]] = {
    "BATCH_ELEMENT_COUNT": lambda shapes: list(map(prod, shapes)),
    "BATCH_ACCUMULATED_ELEMENT_COUNT": lambda shapes: list(accumulate(map(prod, shapes))),
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": lambda shapes: [0, *accumulate(map(prod, shapes))],
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": lambda shapes: np.zeros(max(map(prod, shapes))),
    "BATCH_ITEM_SHAPE": _item_shapes,
    "BATCH_ITEM_SHAPE_FLATTEN": lambda shapes: _item_shapes(shapes).ravel(),
}


class BatchInput(NamedTuple):
    """A tensor that is computed from the shapes of the input `source`."""

    kind: str
    datatype: str
    source: str


class RaggedBatching:
    """A config's ragged inputs, batch inputs and batch outputs.

    `flattened` has the inputs that the model takes in one dimension. Without a `batch_input` or a
    `batch_output` there are none, unless the engine adds those that its file declares so.
    `scattered` maps each batch output to the input whose shapes it has.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        self.batch_inputs = {
            name: BatchInput(
                entry.get("kind", "BATCH_ELEMENT_COUNT"),
                entry.get("data_type", "").removeprefix("TYPE_"),
                source,
            )
            for entry in config.get("batch_input", ())
            for name in entry["target_name"]
            for source in entry["source_input"]
        }
        self.scattered = {
            name: source
            for entry in config.get("batch_output", ())
            for name in entry["target_name"]
            for source in entry["source_input"]
        }
        self.flattened = ragged_inputs(config) if self.batch_inputs or self.scattered else set()

    def describe(self, inputs: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
        """Compute the batch inputs from each request's inputs, before any padding."""
        return {
            name: np.asarray(
                _KINDS[kind]([arrays[source].shape for arrays in inputs]), DTYPES[datatype]
            )
            for name, (kind, datatype, source) in self.batch_inputs.items()
        }

    def scatter(
        self,
        signature: Signature,
        names: Sequence[str],
        outputs: Sequence[Array],
        inputs: Sequence[Mapping[str, Array]],
    ) -> dict[str, list[Array]]:
        """Return each request's part of each batch output. Raises Fault if a size is wrong."""
        if not self.scattered:
            return {}
        return {
            name: self._parts(signature, name, array, inputs)
            for name, array in zip(names, outputs, strict=True)
            if name in self.scattered
        }

    def _parts(
        self, signature: Signature, name: str, array: Array, inputs: Sequence[Mapping[str, Array]]
    ) -> list[Array]:
        spec, source = signature.outputs[name], self.scattered[name]
        # A variable dimension takes the size of the input's dimension in the same place.
        shapes = [
            [
                arrays[source].shape[axis] if size == -1 else size
                for axis, size in enumerate(spec.model_shape)
            ]
            for arrays in inputs
        ]
        bounds = [0, *accumulate(map(prod, shapes))]
        if array.size != bounds[-1]:
            finding = SHAPE_MISMATCH(
                f"batch output `{name}` of model `{signature.model}` has {array.size} elements, "
                f"but the shapes of `{source}` in its {len(inputs)} request(s) need {bounds[-1]}",
                f"make the model return {spec} for each request, end to end, or change the "
                "output's `dims`",
                model=signature.model,
                version=signature.version,
                tensor=name,
                actual_shape=array.shape,
                declared_at=spec.where,
            )
            raise Fault(finding.with_status("INTERNAL"))
        flat = array.reshape(-1)
        parts = zip(pairwise(bounds), shapes, strict=True)
        return [flat[start:stop].reshape(shape) for (start, stop), shape in parts]


def ragged_inputs(config: dict[str, Any]) -> set[str]:
    """Return the inputs that have `allow_ragged_batch`."""
    return {tensor["name"] for tensor in config["input"] if tensor.get("allow_ragged_batch")}

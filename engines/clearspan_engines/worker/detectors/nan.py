"""Finds NaN in a model's outputs."""

from ...findings.catalogue.tensors import NAN_OUTPUT
from ...findings.finding import Finding
from ...protocol.tensors import FLOAT_TYPES, has_nan
from .base import OutputDetector, ProducedTensor


class NanDetector(OutputDetector):
    """Warns of NaN in a floating-point output. The gateway drops that if an input had NaN too."""

    datatypes = FLOAT_TYPES

    def inspect(self, output: ProducedTensor) -> Finding | None:
        if not has_nan(output.array, output.datatype):
            return None
        return NAN_OUTPUT(
            f"{output.subject} holds NaN, although none of the model's inputs does",
            "look for an overflow, 0/0, or the log or root of a negative number",
            actual_shape=output.array.shape,
        )

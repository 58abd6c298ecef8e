"""Warns when a client asks to classify an output whose label file does not match its values."""

import math
from collections.abc import Sequence

from clearspan_engines.findings.catalogue.tensors import LABELS_MISMATCH
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.signature import Signature
from clearspan_engines.protocol.tensors import Tensor

from .throttle import Throttle


class LabelCounts:
    """Compares the number of an output's values with that of its labels.

    This waits for a request that classifies, because other programs, such as DeepStream, read a
    detector's label file for themselves.
    """

    def __init__(self) -> None:
        self._throttle = Throttle()

    def inspect(
        self, signature: Signature, tensor: Tensor, labels: Sequence[str], now_ns: int
    ) -> Finding | None:
        values = math.prod(tensor.shape[1:] if signature.max_batch_size else tensor.shape)
        count = len(labels)
        while count and not labels[count - 1].strip():  # Editors leave blank lines at the end.
            count -= 1
        # A file may name only the first few classes on purpose, but hardly all except one.
        if not (count and values) or count <= values <= len(labels) or values > count + 1:
            return None
        if not self._throttle.allows((signature.model, signature.version, tensor.name), now_ns):
            return None
        return LABELS_MISMATCH(
            f"a client asked for the classification of output `{tensor.name}` of model "
            f"`{signature.model}`, which has {values:,} values, but its label file has {count:,}",
            "look for a header or a `background` class on one side only, which shifts every label"
            if abs(values - count) == 1 and values > 1
            else "classification ranks the values as scores, and labels their positions; if they "
            "are class IDs, look their labels up in the client, and otherwise check the file",
            model=signature.model,
            version=signature.version,
            tensor=tensor.name,
            values=values,
            labels=count,
        )

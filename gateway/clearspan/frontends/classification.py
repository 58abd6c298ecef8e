"""The classification extension: the top scores of each row, as `score:index[:label]`."""

import io
import math
from collections.abc import Sequence

import numpy as np

from clearspan_engines.findings.catalogue.tensors import OUTPUT_UNENCODABLE
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.signature import Signature
from clearspan_engines.protocol.tensors import Tensor, pack_elements, to_array, widen_bf16

from .offload import compute

# `compute` chooses where to run by a size in bytes. Formatting one `score:index` string costs about
# as much as sorting this many bytes of scores.
_BYTES_PER_ENTRY = 16
_PIECE_ENTRIES = 8192


def classify(signature: Signature, tensor: Tensor, classes: int, labels: Sequence[str]) -> Tensor:
    """Replace scores by their top classes. Raises Fault, or TooHeavyError on the event loop."""
    if tensor.datatype in ("BYTES", "BOOL"):
        raise Fault(
            OUTPUT_UNENCODABLE(
                f"output `{tensor.name}` of model `{signature.model}` is {tensor.datatype}, which "
                "cannot be classified",
                "leave out its `classification` parameter",
                model=signature.model,
                tensor=tensor.name,
            )
        )
    batch = tensor.shape[:1] if signature.max_batch_size else ()
    rows, columns = math.prod(batch), math.prod(tensor.shape[len(batch) :])
    classes = min(classes, columns)
    table = Tensor(tensor.name, tensor.datatype, (rows, columns), tensor.data)
    size = len(tensor.data) + rows * classes * _BYTES_PER_ENTRY
    data = compute(size, _top_entries, table, classes, labels)
    return Tensor(tensor.name, "BYTES", (*batch, classes), data)


def _top_entries(table: Tensor, classes: int, labels: Sequence[str]) -> bytes:
    rows = to_array(table)
    rows = widen_bf16(rows) if table.datatype == "BF16" else rows
    is_float = rows.dtype.kind == "f"
    # Negating puts NaN last, and inverting cannot overflow. Ties keep the lower index first.
    ranked = np.argsort(-rows if is_float else ~rows, axis=1, kind="stable")[:, :classes]
    scores, indices = np.take_along_axis(rows, ranked, axis=1).ravel(), ranked.ravel()
    packed = io.BytesIO()
    for start in range(0, len(scores), _PIECE_ENTRIES):
        piece = slice(start, start + _PIECE_ENTRIES)
        entries = [
            (f"{score:f}:{index}" if is_float else f"{score}:{index}")
            + (f":{labels[index]}" if index < len(labels) else "")
            for score, index in zip(scores[piece].tolist(), indices[piece].tolist(), strict=True)
        ]
        packed.write(pack_elements(entries))
    return packed.getvalue()

"""Tells exhausted memory and a ruined CUDA context from a model's ordinary failures."""

import re
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from ..findings.catalogue.devices import CUDA_CONTEXT_LOST, OUT_OF_MEMORY
from ..findings.finding import Finding
from ..protocol.tensors import Shape, describe
from . import cuda
from .places import root_cause
from .state import WorkerCall

_GPU_LIBRARY = re.compile("cuda|cublas|cudnn|cufft|cusolver|nccl|tensorrt", re.IGNORECASE)
# These are the messages of PyTorch (also inside TorchScript), CUDA and ONNX Runtime.
_NO_MEMORY = re.compile(
    r"CUDA (?:error: |failure 2: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY|_STATUS_ALLOC_FAILED"
    r"|DefaultCPUAllocator: can't allocate|Failed to allocate memory for requested buffer"
    r"|Available memory of \d+ is smaller than requested|std::bad_alloc"
)
_MAX_SHOWN_SHAPES = 8


def library_text(error: BaseException) -> str:
    """Return the text of an exception's root cause if a library raised it, and otherwise "".

    Other text proves nothing: a KeyError may quote whatever a client sent, and a
    TritonModelException may quote the failure of another model.
    """
    root = root_cause(error)
    package = type(root).__module__.partition(".")[0]
    is_native = isinstance(root, RuntimeError) or package not in ("builtins", "clearspan_engines")
    try:
        return f"{type(root).__name__} {root}" if is_native else ""
    except Exception:
        return ""


def is_out_of_memory(error: BaseException) -> bool:
    found = _NO_MEMORY.search(library_text(error))
    return bool(found) or isinstance(root_cause(error), MemoryError)


def as_lost_context(finding: Finding, error_text: str, instance: str) -> Finding | None:
    """Return the finding as `cuda_context_lost`, if the CUDA context is beyond use.

    Only the driver decides that. It is asked whenever the text names a GPU library.
    """
    if not (_GPU_LIBRARY.search(error_text) and (name := cuda.fatal_error())):
        return None
    message = f"the CUDA context is lost to {name}, so the worker is replaced: {finding.message}"
    hint = (
        "look for an index out of range, such as a token id or a label; set "
        "CUDA_LAUNCH_BLOCKING=1 to see which line launched the kernel"
    )
    return _recode(finding, CUDA_CONTEXT_LOST(message, hint, instance=instance, cuda_error=name))


def batch_shapes(calls: Sequence[WorkerCall]) -> list[str]:
    """Describe a batch's inputs, adding up the rows of those that can be concatenated."""
    totals: Counter[tuple[str, str, Shape, bool]] = Counter()
    for call in calls:
        for tensor in call.inputs:
            shape = tensor.shape[1:] if call.rows else tensor.shape
            totals[tensor.name, tensor.datatype, shape, call.rows > 0] += call.rows
    return [
        f"{name} {describe(datatype, (rows, *shape) if batched else shape)}"
        for (name, datatype, shape, batched), rows in totals.items()
    ]


def as_out_of_memory(finding: Finding, calls: Sequence[WorkerCall], instance: str) -> Finding:
    """Return the finding as `out_of_memory`, with the shapes of the batch that caused it."""
    if not calls:
        hint = (
            "lower `count` in `instance_group`, use smaller weights, or free memory on the device"
        )
        return _recode(finding, OUT_OF_MEMORY(f"out of memory: {finding.message}", hint))
    shapes = batch_shapes(calls)
    batch = f"{len(calls)} requests" if len(calls) > 1 else "one request"
    listed = ", ".join(shapes[:_MAX_SHOWN_SHAPES]) or "no inputs"
    remedy = "lower `max_batch_size`" if len(calls) > 1 else "send smaller inputs, or bound `dims`"
    recoded = OUT_OF_MEMORY(
        f"out of memory on a batch of {batch} ({listed}): {finding.message}",
        f"{remedy}, or run fewer instances on this device",
        instance=instance,
        batch_size=len(calls),
        input_shapes=shapes,
    )
    return _recode(finding, recoded)


def _recode(original: Finding, recoded: Finding) -> Finding:
    """Return `recoded` with the context, source line and traceback of `original`."""
    context = {**original.context, **recoded.context}
    return replace(recoded.with_origin_of(original), context=context, verbatim=original.verbatim)

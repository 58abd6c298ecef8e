"""Tells exhausted memory and a ruined CUDA context from a model's ordinary failures."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..findings.catalogue.devices import CUDA_CONTEXT_LOST, OUT_OF_MEMORY
from ..findings.finding import Finding
from ..protocol.tensors import Shape, describe
from . import cuda
from .places import root_cause

if TYPE_CHECKING:
    from .calls import Call
    from .context import Desk

_GPU_LIBRARY = re.compile("cuda|cublas|cudnn|cufft|cusolver|nccl|tensorrt", re.IGNORECASE)
# The words of PyTorch (which TorchScript wraps in a RuntimeError), CUDA and ONNX Runtime.
_NO_MEMORY = re.compile(
    r"CUDA (?:error: |failure 2: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY|_STATUS_ALLOC_FAILED"
    r"|DefaultCPUAllocator: can't allocate|Failed to allocate memory for requested buffer"
    r"|Available memory of \d+ is smaller than requested|std::bad_alloc"
)
_MAX_SHOWN_SHAPES = 8


def reconsider(
    desk: Desk, finding: Finding, error: BaseException, calls: Sequence[Call]
) -> Finding:
    """The finding for an exception that hit `calls`. Does not return if the context is lost."""
    root = root_cause(error)
    # Only a library's own exception counts. A KeyError may quote whatever a client sent, and a
    # TritonModelException the failure of another model.
    package = type(root).__module__.partition(".")[0]
    is_native = isinstance(root, RuntimeError) or package not in ("builtins", "clearspan_engines")
    try:
        text = f"{type(root).__name__} {root}" if is_native else ""
    except Exception:
        text = ""
    check_context(desk, finding, text)
    if isinstance(root, MemoryError) or _NO_MEMORY.search(text):
        return _out_of_memory(desk, finding, calls)
    return finding


def check_context(desk: Desk, finding: Finding, text: str) -> None:
    """Retire the worker if CUDA is beyond use. `text` prompts the question; the driver answers."""
    if not desk.loading and _GPU_LIBRARY.search(text) and (name := cuda.fatal_error()):
        message = f"the CUDA context is lost to {name}, so the worker is replaced: "
        hint = (
            "look for an index out of range, such as a token id or a label; set "
            "CUDA_LAUNCH_BLOCKING=1 to see which line launched the kernel"
        )
        facts = {"instance": desk.load.instance, "cuda_error": name}
        desk.retire(_recode(finding, CUDA_CONTEXT_LOST(message + finding.message, hint, **facts)))


def batch_shapes(calls: Sequence[Call]) -> list[str]:
    """The batch's inputs, with the rows of those that can be joined added up."""
    totals: Counter[tuple[str, str, Shape, bool]] = Counter()
    for call in calls:
        for tensor in call.inputs:
            shape = tensor.shape[1:] if call.rows else tensor.shape
            totals[tensor.name, tensor.datatype, shape, call.rows > 0] += call.rows
    return [
        f"{name} {describe(datatype, (rows, *shape) if batched else shape)}"
        for (name, datatype, shape, batched), rows in totals.items()
    ]


def _out_of_memory(desk: Desk, finding: Finding, calls: Sequence[Call]) -> Finding:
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
        instance=desk.load.instance,
        batch_size=len(calls),
        input_shapes=shapes,
    )
    return _recode(finding, recoded)


def _recode(original: Finding, recoded: Finding) -> Finding:
    """The new code and words, at the original's place."""
    context = original.context | recoded.context
    kept = {name: getattr(original, name) for name in ("source", "traceback", "verbatim")}
    return replace(recoded, context=context, **kept)

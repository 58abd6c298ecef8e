"""Checks the names, types and shapes of a model's inputs and outputs."""

from collections.abc import Iterator, Sequence

from clearspan_engines.findings.catalogue.configs import CONFIG_INVALID
from clearspan_engines.findings.finding import Finding

from ..config.schema import Message
from ..model_source import ModelSource


def check_tensors(source: ModelSource) -> Iterator[Finding]:
    for side in ("input", "output"):
        first_of: dict[str, int] = {}
        for index, tensor in enumerate(getattr(source.config, side)):
            subject = f"{side} `{tensor.name}`" if tensor.name else f"{side} number {index + 1}"
            for field, problem, hint in _problems(source, tensor):
                message = f"{subject} of model `{source.name}` {problem}"
                yield source.finding(
                    CONFIG_INVALID, (side, index, field), message, hint, tensor=tensor.name
                )
            first = first_of.setdefault(tensor.name, index)
            # Triton takes the first and loads, so an exact repeat does no harm.
            if tensor.name and tensor != getattr(source.config, side)[first]:
                yield source.finding(
                    CONFIG_INVALID,
                    (side, index, "name"),
                    f"{subject} of model `{source.name}` is declared twice, differently",
                    "remove or rename one of them; until then the first is used",
                    severity="warning",
                    tensor=tensor.name,
                    declared_at=source.where(side, first),
                )


def _problems(source: ModelSource, tensor: Message) -> Iterator[tuple[str, str, str]]:
    """Yield the field at fault, the problem and a hint, for each mistake in one tensor."""
    dims = list(tensor.dims)
    if not tensor.name:
        yield "name", "has no `name`", 'add `name: "..."`'
    if not tensor.data_type and not source.provisional:
        yield "data_type", "has no `data_type`", "add one, such as `data_type: TYPE_FP32`"
    if not dims:
        if not source.provisional:
            yield "dims", "has no `dims`", "add them; a single value is `dims: [ 1 ]`"
        return
    if not _valid_sizes(dims):
        yield "dims", f"has dims {dims}", "each size must be at least 1, or -1 for any size"
    elif tensor.HasField("reshape"):
        yield from _reshape_problems(source, dims, list(tensor.reshape.shape))
    if getattr(tensor, "format", 0) and len(dims) != 3:
        name = tensor.Format.Name(tensor.format)
        yield "format", f"is {name}, which needs 3 dims, but has {dims}", "remove `format`"
    for flag in ("is_shape_tensor", "is_non_linear_format_io"):
        if source.engine and getattr(tensor, flag, False):
            yield flag, f"sets `{flag}`, which only TensorRT models can", f"remove `{flag}`"


def _reshape_problems(
    source: ModelSource, dims: list[int], shape: list[int]
) -> Iterator[tuple[str, str, str]]:
    if not _valid_sizes(shape):
        yield "reshape", f"is reshaped to {shape}", "each size must be at least 1, or -1"
    elif _fixed_runs(dims) != _fixed_runs(shape):
        hint = "both must hold as many elements, with each -1 between the same fixed sizes"
        yield "reshape", f"has dims {dims}, which cannot be reshaped to {shape}", hint
    elif not shape and source.config.max_batch_size == 0 and not source.provisional:
        problem = "is reshaped to a scalar, which needs a batch dimension, but max_batch_size is 0"
        yield "reshape", problem, "remove `reshape`, or set `max_batch_size` above 0"


def _valid_sizes(shape: Sequence[int]) -> bool:
    return all(size >= 1 or size == -1 for size in shape)


def _fixed_runs(shape: Sequence[int]) -> list[int]:
    """Count the elements before, between and after the sizes that are -1."""
    runs = [1]
    for size in shape:
        if size == -1:
            runs.append(1)
        else:
            runs[-1] *= size
    return runs

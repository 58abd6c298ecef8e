"""Follows the batch dimension through a graph, to find a reshape that fits only one batch size.

An engine translates the operations that it knows into `AxisStep`s. The batch is followed only
through those, so weights, shapes and the results of unknown operations never raise an alarm.

A reshape of the batch is at fault in two cases. If its target is all constants, the number of
elements is fixed, and other batch sizes fail. If its target starts with 1 and leaves a size open,
the rows are folded into one. Models do that on purpose and unfold them later, so it counts only if
the folded tensor reaches an output.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from ..findings.catalogue.model_files import BATCH_SIZE_FIXED
from .inspection import Flaw

Kind = Literal["rowwise", "product", "along", "remove", "insert", "permute", "swap", "reshape"]


class AxisStep(NamedTuple):
    """One operation, by what it does to the axes of its data.

    - `rowwise` keeps the axes, as do elementwise operations, convolutions and normalizations.
    - `product` multiplies matrices, and so consumes the last axis of its first input.
    - `along` changes the sizes of the axes in `numbers`. `remove` drops them, `insert` adds them.
    - `permute` puts the axes in the order of `numbers`, and `swap` exchanges two.
    - `reshape` has its target in `numbers`, with None for a size that is computed at run time.

    `keeps_rank` is false if the rank changes in a way that the kind does not tell.
    """

    kind: Kind
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    numbers: tuple[int | None, ...] = ()
    keeps_rank: bool = True


class _Batch(NamedTuple):
    """Where the batch lies in a tensor whose size grows with it. None means not known."""

    axis: int | None
    rank: int | None
    folded_by: AxisStep | None = None


def fixed_reshapes(
    steps: Iterable[AxisStep], input_ranks: Mapping[str, int], outputs: Collection[str]
) -> list[AxisStep]:
    """Return the reshapes that fit only one batch size. `steps` are in the order that they run."""
    batches = {name: _Batch(0, rank) for name, rank in input_ranks.items()}
    fixed = []
    for step in steps:
        carried = [batches[name] for name in step.inputs if name in batches]
        if not carried:
            continue
        # Broadcasting against a tensor that still has its rows brings them back.
        batch = min(carried, key=lambda each: (each.folded_by is not None, -(each.rank or 0)))
        if step.kind == "reshape" and _is_constant(step.numbers):
            fixed.append(batch.folded_by or step)
        elif (after := _follow(step, batch)) is not None:
            after = after if step.keeps_rank else after._replace(rank=None)
            batches.update(dict.fromkeys(step.outputs, after))
    folded = (batches[name] for name in outputs if name in batches)
    fixed += [batch.folded_by for batch in folded if batch.folded_by and batch.axis == 0]
    return list(dict.fromkeys(fixed))


def reshape_flaws(model: str, reshapes: list[AxisStep], max_batch_size: int) -> Iterator[Flaw]:
    """Yield a flaw for the first of these reshapes, since one new export mends them all."""
    if not reshapes:
        return
    first = reshapes[0]
    target = ", ".join("?" if size is None else str(size) for size in first.numbers)
    effect = "fits only one batch size" if _is_constant(first.numbers) else "joins all rows in one"
    others = f"; {len(reshapes) - 1} more reshape(s) are fixed too" if len(reshapes) > 1 else ""
    yield Flaw(
        BATCH_SIZE_FIXED,
        f"model `{model}` has `max_batch_size: {max_batch_size}`, but `{first.name}` in its file "
        f"reshapes the batch to [{target}], which {effect}{others}",
        "export it again with the batch size taken from the input, as in `x.view(x.size(0), ...)`; "
        "if it was exported for one row, `max_batch_size: 1` serves it meanwhile",
        {"node": first.name, "max_batch_size": max_batch_size},
    )


def _is_constant(target: tuple[int | None, ...]) -> bool:
    return all(size is not None and size > 0 for size in target)


def _follow(step: AxisStep, batch: _Batch) -> _Batch | None:
    """Return where the batch lies after a step, or None if it may be gone."""
    axis, rank = batch.axis, batch.rank
    if step.kind == "rowwise":
        return batch
    if step.kind == "product":
        return batch if axis == 0 and rank != 1 else None
    if step.kind == "reshape":
        return _follow_reshape(step, batch)
    axes = _resolve(step, rank)
    if axis is None or axes is None:
        only_moves = step.kind in ("insert", "permute", "swap")
        return _Batch(None, None) if only_moves else None
    if step.kind == "permute":
        return batch._replace(axis=axes.index(axis) if axis in axes else None, rank=len(axes))
    if step.kind == "swap":
        return batch._replace(axis=sum(axes) - axis if axis in axes else axis)
    if step.kind == "insert":
        for added in sorted(axes):
            axis += added <= axis
        return batch._replace(axis=axis, rank=rank and rank + len(axes))
    if axis in axes:
        return None
    if step.kind == "remove":
        axis -= sum(removed < axis for removed in axes)
        return batch._replace(axis=axis, rank=rank and rank - len(axes))
    return batch


def _follow_reshape(step: AxisStep, batch: _Batch) -> _Batch:
    target = step.numbers
    rank = None if None in target else len(target)
    if target[0] == 1 and batch.axis == 0:
        return _Batch(0, rank, batch.folded_by or step)
    # A reshape keeps the order of the elements, so an outermost batch stays outermost.
    stays_first = batch.axis == 0 and target[0] in (None, -1, 0)
    return _Batch(0 if stays_first else None, rank)


def _resolve(step: AxisStep, rank: int | None) -> list[int] | None:
    """Return a step's axes, counted from the front, or None if they cannot be known."""
    axes = [axis for axis in step.numbers if axis is not None]
    if not axes or len(axes) < len(step.numbers):
        return None
    if rank is None:
        if min(axes) < -1:
            return None
        rank = 64  # The last axis is taken to be far from the batch.
    if step.kind == "insert":
        rank += len(axes)
    return [axis % rank for axis in axes] if rank else None

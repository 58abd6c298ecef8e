"""What a model takes and gives, as its config declares."""

from collections.abc import Sequence

from msgspec import Struct

from .tensors import Shape, describe


class TensorSpec(Struct, frozen=True):
    name: str
    datatype: str  # the protocol's spelling: FP32, BYTES
    shape: Shape  # as clients see it: `dims`, after a -1 if the model batches
    reshape: Shape | None = None  # as the model sees it, likewise, if the config has `reshape`
    optional: bool = False
    ragged: bool = False
    where: str = ""  # the `file:line` that declares it

    def __str__(self) -> str:
        return describe(self.datatype, self.shape)


class Signature(Struct, frozen=True):
    model: str
    version: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    max_batch_size: int = 0
    decoupled: bool = False


def fits(shape: Sequence[int], pattern: Sequence[int]) -> bool:
    """Whether two shapes can be the same, where -1 on either side is any size."""
    return len(shape) == len(pattern) and all(
        size == wanted or wanted == -1 or size == -1
        for size, wanted in zip(shape, pattern, strict=True)
    )


def recast(shape: Shape, source: Shape, target: Shape) -> Shape:
    """Carry `shape`, which fits `source`, over to `target`: free sizes keep their order."""
    free = iter([size for size, declared in zip(shape, source, strict=True) if declared == -1])
    return tuple(next(free) if size == -1 else size for size in target)


def adapt_batch(shape: Shape, batched: bool, pattern: Shape, wants_batch: bool) -> Shape:
    """Add or drop a batch of one where a batching and a non-batching model meet, as Triton does."""
    if wants_batch and not batched and fits(shape, pattern[1:]):
        return (1, *shape)
    if batched and not wants_batch and not fits(shape, pattern) and fits(shape[:1], (1,)):
        return shape[1:]
    return shape

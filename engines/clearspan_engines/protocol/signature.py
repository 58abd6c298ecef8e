"""What a model takes and gives, as its config declares."""

from collections.abc import Sequence

from msgspec import Struct

from .tensors import Shape, describe


class TensorSpec(Struct, frozen=True):
    """An input or output as the config declares it, at the `file:line` in `where`.

    `datatype` has the protocol's spelling, such as FP32 or BYTES. `shape` is what clients see, and
    `reshape` what the model sees if that differs. Both begin with -1 if the model batches.
    """

    name: str
    datatype: str
    shape: Shape
    reshape: Shape | None = None
    optional: bool = False
    ragged: bool = False
    where: str = ""

    @property
    def model_shape(self) -> Shape:
        """The shape that the model sees."""
        return self.shape if self.reshape is None else self.reshape

    def __str__(self) -> str:
        return describe(self.datatype, self.shape)


class Signature(Struct, frozen=True):
    """The inputs and outputs of one version of a model, and whether it batches or streams.

    `pad_values` has the bytes of the element that each input of CLEARSPAN_PAD is padded with.
    `trims` has the inputs whose lengths each output of CLEARSPAN_TRIM is cut to.
    """

    model: str
    version: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    max_batch_size: int = 0
    decoupled: bool = False
    pad_values: dict[str, bytes] = {}
    trims: dict[str, tuple[str, ...]] = {}


def fits(shape: Sequence[int], pattern: Sequence[int]) -> bool:
    """Return whether two shapes can be the same, where -1 on either side is any size."""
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

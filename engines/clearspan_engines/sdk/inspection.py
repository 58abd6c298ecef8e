"""The flaws that reading a model's file can show, in words that all engines share.

An engine that can read its file has a module `inspection.py` with an `inspect_file` function, which
`clearspan check` calls through `inspect_main.py`, and which may complete the config that it is
given. At load, see `TensorEngine.report_flaws`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ..findings.catalogue.model_files import BATCH_SIZE_FIXED, TRAINING_MODE
from ..findings.finding import Code, Finding, name_list
from .ragged import RaggedBatching
from .server_tensors import sequence_states

_MAX_NAMED = 3
_TRAINING_EFFECTS = {
    "dropout": "answers are random",
    "normalization": "answers use the statistics of the data at hand, not the learned ones",
}


class CannotInspect(Exception):
    """The file could not be read. The text says why, as a clause."""


class Flaw(NamedTuple):
    """A finding that does not yet know its model's version and file."""

    code: Code
    message: str
    hint: str
    context: dict[str, Any]

    def finding(self, model: str, version: str, where: str) -> Finding:
        return self.code(
            self.message, self.hint, model=model, version=version, where=where, **self.context
        )


class TrainingOperation(NamedTuple):
    """An operation that is fixed in training mode. `name` helps a person to find it."""

    kind: Literal["dropout", "normalization"]
    name: str


def training_flaws(model: str, operations: Sequence[TrainingOperation]) -> Iterator[Flaw]:
    """Yield one flaw for all these operations, since one new export mends them all."""
    if not operations:
        return
    kinds = sorted({operation.kind for operation in operations})
    names = list(dict.fromkeys(operation.name for operation in operations))
    yield Flaw(
        TRAINING_MODE,
        f"model `{model}` was exported with {' and '.join(kinds)} in training mode "
        f"({name_list(names, _MAX_NAMED)}), so "
        + ", and ".join(_TRAINING_EFFECTS[kind] for kind in kinds),
        "call `eval()` on the module before you trace or export it, and pass "
        "`training=self.training` to functional calls; the mode cannot be changed at load",
        {"operations": len(operations)},
    )


def fixed_input_flaws(
    model: str, rows: dict[str, int], max_batch_size: int, remedy: str
) -> Iterator[Flaw]:
    """Yield a flaw for the first of the inputs in `rows`, whose first dimensions are fixed."""
    for name, count in list(rows.items())[:1]:
        yield Flaw(
            BATCH_SIZE_FIXED,
            f"model `{model}` has `max_batch_size: {max_batch_size}`, but its file fixes the first "
            f"dimension of input `{name}` at {count}, so a batch of any other size fails",
            f"{remedy}; or set `max_batch_size: 0`, and put that dimension in `dims`",
            {"tensor": name, "max_batch_size": max_batch_size},
        )


def input_ranks(config: dict[str, Any]) -> dict[str, int]:
    """Return the rank of each input that has the batch as its first dimension."""
    ranks = {state["input_name"]: 1 + len(state["dims"]) for state in sequence_states(config)}
    flattened = RaggedBatching(config).flattened
    for tensor in config["input"]:
        if not tensor.get("is_shape_tensor") and tensor["name"] not in flattened:
            dims = tensor["reshape"]["shape"] if "reshape" in tensor else tensor.get("dims", ())
            ranks[tensor["name"]] = 1 + len(dims)
    return ranks

"""What the tests that `clearspan make-test` writes need. Any other test may use it too."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from clearspan_engines.protocol.tensors import Array, Tensor

from ..replay.differences import Tolerance, compare_responses, word_difference
from ..replay.npz import read_npz
from ..text import printable
from .arrays import Inputs, to_arrays, to_tensors
from .stand_ins import StandIn

# This is the outputs of one response, or a list of those of a stream.
Answer = Inputs | Sequence[Inputs]


def load_tensors(file: str | os.PathLike[str]) -> dict[str, Array]:
    """Read a file from `capture --npz` or `make-test`, bit for bit. BF16 comes as uint16."""
    return to_arrays(read_npz(Path(file)).values())


def assert_outputs_match(
    actual: Answer,
    expected: Answer,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    bf16: Collection[str] = (),
) -> None:
    """Fail, giving the size of each difference, unless the outputs agree but for float rounding.

    `bf16` names the outputs whose uint16 arrays hold BF16.
    """
    __tracebackhide__ = True
    before, after = (_responses(answer, bf16) for answer in (expected, actual))
    differences = compare_responses(before, after, Tolerance(rtol, atol))
    if lines := [printable(word_difference(d)) for d in differences if d.beyond_tolerance]:
        raise AssertionError("\n".join(lines))


def playback(calls: Sequence[tuple[Inputs, Answer]]) -> StandIn:
    """Make a stand-in from pairs of inputs and answers.

    It gives the first unused answer to the same inputs, or else the first unused one. When all
    are used, it starts again.
    """
    known = [(to_arrays(to_tensors(inputs, {})), answer) for inputs, answer in calls]
    unused: list[int] = []

    def stand_in(inputs: dict[str, Array]) -> Inputs | list[Inputs]:
        unused[:] = unused or range(len(known))
        index = next((i for i in unused if _are_equal(known[i][0], inputs)), unused[0])
        unused.remove(index)
        answer = known[index][1]
        return answer if isinstance(answer, Mapping) else list(answer)

    return stand_in


def _are_equal(these: dict[str, Array], those: dict[str, Array]) -> bool:
    return these.keys() == those.keys() and all(np.array_equal(these[n], those[n]) for n in these)


def _responses(answer: Answer, bf16: Collection[str]) -> list[list[Tensor]]:
    listed = [answer] if isinstance(answer, Mapping) else answer
    responses = [to_tensors(outputs, {}) for outputs in listed if outputs]
    for tensor in (tensor for outputs in responses for tensor in outputs):
        if tensor.name in bf16 and tensor.datatype == "UINT16":
            tensor.datatype = "BF16"
    return responses

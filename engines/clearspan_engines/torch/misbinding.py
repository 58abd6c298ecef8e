"""Finds tensors that are bound to one argument or result of `forward`, but named after another.

A config may name its tensors as it likes, so a name that matches nothing proves nothing. A tensor
is misbound if it has exactly another slot's name. If it only shares words with that name, as `mask`
does with `attention_mask`, the tensor in that slot must be out of place too.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from ..sdk import name_list
from ..sdk.codes import TENSOR_MISBOUND
from ..sdk.inspection import Flaw
from .naming import without_index

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")
_GENERIC_WORDS = {"arg", "args", "argument", "in", "input", "inputs", "out", "output", "outputs"}
_UNRELATED, _SHARES_WORDS, _SAME = range(3)


def misbound(bound: Mapping[str, str], slots: Sequence[str]) -> dict[str, str]:
    """Map each misbound tensor to the slot that it is named after. `bound` has their slots now."""
    words = {name: _words(without_index(name)) for name in bound}
    uses = Counter(words.values())
    is_permutation = set(words.values()) == set(map(_words, bound.values()))
    holders = {slot: name for name, slot in bound.items()}

    def likeness(name: str | None, slot: str) -> int:
        return _UNRELATED if name is None else _likeness(words[name], _words(slot))

    suspects = {}
    for name, own in bound.items():
        # Names such as `input1` may only count from another start than the slots do.
        is_vague = not _telling(words[name]) or _letters(words[name]) == _letters(_words(own))
        if uses[words[name]] > 1 or (is_vague and not is_permutation):
            continue
        best = max(likeness(name, slot) for slot in slots)
        meant, *ties = [slot for slot in slots if likeness(name, slot) == best]
        if not ties and best > max(likeness(name, own), likeness(holders.get(meant), meant)):
            suspects[name] = meant
    return {
        name: meant
        for name, meant in suspects.items()
        if likeness(name, meant) == _SAME or holders.get(meant) in suspects
    }


def misbinding_flaws(
    model: str, side: Literal["input", "output"], bound: Mapping[str, str], slots: Sequence[str]
) -> Iterator[Flaw]:
    """Yield one flaw for all the misbound inputs or outputs of a model."""
    if not (meant := misbound(bound, slots)):
        return
    slot, verb = ("argument", "takes") if side == "input" else ("result", "returns")
    pairs = " and ".join(f"{side} `{name}` to {slot} `{bound[name]}`" for name in meant)
    renamed = [f"{without_index(name)}__{slots.index(meant[name])}" for name in meant]
    yield Flaw(
        TENSOR_MISBOUND,
        f"model `{model}` binds {pairs} by position, although `forward` {verb} "
        f"{name_list(slots)}, in that order",
        f"give every {side} the position of its {slot}, as in {name_list(renamed)}"
        + (", or exactly its argument's name" if side == "input" else ""),
        {"tensor": next(iter(meant))},
    )


def _words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD.findall(name))


def _letters(words: tuple[str, ...]) -> list[str]:
    return [word for word in words if not word.isdigit()]


def _telling(words: tuple[str, ...]) -> set[str]:
    return set(_letters(words)) - _GENERIC_WORDS


def _likeness(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    if "".join(first) == "".join(second):
        return _SAME
    fewer, more = sorted((_telling(first), _telling(second)), key=len)
    return _SHARES_WORDS if fewer and fewer <= more else _UNRELATED

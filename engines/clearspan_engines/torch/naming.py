"""Matches a config's tensors to a function's arguments and results, by Triton's conventions."""

import re
from collections.abc import Sequence

from ..sdk import name_list

_INDEXED = re.compile(r".+__([0-9]{1,9})")


class NamingError(ValueError):
    """The config's inputs cannot be matched to the arguments of `forward`."""


def positions(names: Sequence[str]) -> list[int]:
    """Return the index after each `name__` if all have one, and otherwise the config's order."""
    matches = [_INDEXED.fullmatch(name) for name in names]
    indexes = [int(match[1]) for match in matches if match]
    return indexes if len(indexes) == len(names) else list(range(len(names)))


def match_inputs(names: Sequence[str], arguments: Sequence[str], required: int) -> dict[str, str]:
    """Map each input to its argument. The first `required` arguments have no default."""
    # torch.export writes argument names in lower case.
    by_name = {argument.lower(): argument for argument in arguments} | {a: a for a in arguments}
    named = {
        name: argument
        for name in names
        if (argument := by_name.get(name) or by_name.get(name.lower()))
    }
    takes = f"`forward` takes {name_list(arguments)}"
    if len(named) < len(names):
        indexes = positions(names)
        for name, index in zip(names, indexes, strict=True):
            if index >= len(arguments):
                raise NamingError(f"input `{name}` would be argument {index}, but {takes}")
        named = {name: arguments[index] for name, index in zip(names, indexes, strict=True)}
    if len(set(named.values())) < len(named):
        raise NamingError(f"two of the inputs {name_list(names)} name one argument; {takes}")
    if missing := [argument for argument in arguments[:required] if argument not in named.values()]:
        raise NamingError(f"no input of its config supplies {name_list(missing)}; {takes}")
    return named

"""Matches a config's tensors to a function's arguments and results, by Triton's conventions."""

import re
from collections.abc import Sequence
from typing import Any

from ..sdk import name_list
from ..sdk.server_tensors import sequence_outputs

_INDEXED = re.compile(r".+__([0-9]{1,9})")
_NAMING_HINT = "name each input after its argument, or as NAME__INDEX, counting from 0"


class NamingError(ValueError):
    """The config's inputs cannot be matched to the arguments of `forward`."""

    def __init__(self, reason: str, hint: str = _NAMING_HINT) -> None:
        super().__init__(reason)
        self.hint = hint


def without_index(name: str) -> str:
    return name.rpartition("__")[0] if _INDEXED.fullmatch(name) else name


def positions(names: Sequence[str]) -> list[int]:
    """Return the index after each `name__` if all have one, and otherwise the config's order."""
    matches = [_INDEXED.fullmatch(name) for name in names]
    indexes = [int(match[1]) for match in matches if match]
    return indexes if len(indexes) == len(names) else list(range(len(names)))


def output_positions(config: dict[str, Any]) -> dict[str, int]:
    """Map each output, a sequence's state included, to its place among `forward`'s results."""
    declared = [output["name"] for output in config["output"]]
    outputs = list(dict.fromkeys(declared + sequence_outputs(config)))
    return dict(zip(outputs, positions(outputs), strict=True))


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
    if len(names) > len(arguments):
        hint = "remove from the config the inputs that `forward` does not take"
    else:
        hint = _NAMING_HINT
    if len(named) < len(names):
        indexes = positions(names)
        for name, index in zip(names, indexes, strict=True):
            if index >= len(arguments):
                raise NamingError(f"input `{name}` would be argument {index}, but {takes}", hint)
        named = {name: arguments[index] for name, index in zip(names, indexes, strict=True)}
    if len(set(named.values())) < len(named):
        raise NamingError(f"two of the inputs {name_list(names)} name one argument; {takes}")
    if missing := [argument for argument in arguments[:required] if argument not in named.values()]:
        hint = "declare an input in the config for each argument that has no default"
        raise NamingError(f"no input of its config supplies {name_list(missing)}; {takes}", hint)
    return named

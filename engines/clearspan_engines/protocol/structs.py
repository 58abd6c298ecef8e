"""Quicker writes to the structs that every request fills in."""

from typing import Any, TypeVar

from msgspec import Struct

S = TypeVar("S", bound=type[Struct])


def plain_writes(struct: S) -> S:
    """Lets CPython write the fields itself, in a fifth of the time that msgspec's hook takes.

    The hook only shows an instance to the collector once it gains a container. So this is for a
    struct that has `gc=False`, or that holds a container from the start.
    """
    patched: Any = struct
    patched.__setattr__, patched.__delattr__ = object.__setattr__, object.__delattr__
    return struct

"""Writes values as Python source, laid out as ruff would. Users' text never becomes code."""

import math
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clearspan_engines.protocol.tensors import DTYPES, Tensor, to_array

from ..text import printable

LINE_COLUMNS = 88
_MAX_ARRAY_COLUMNS = 64
_MAX_ARRAY_BYTES = 256


@dataclass(frozen=True)
class Bracketed:
    """Items between brackets. They go on one line if they fit, and else each on its own."""

    opening: str
    items: list["Code"]
    closing: str

    def __str__(self) -> str:
        return f"{self.opening}{', '.join(map(str, self.items))}{self.closing}"


Code = str | Bracketed


def around(before: str, code: Code, after: str = "") -> Code:
    if isinstance(code, str):
        return f"{before}{code}{after}"
    return replace(code, opening=before + code.opening, closing=code.closing + after)


def call(function: str, *arguments: Code, **keywords: Code | None) -> Bracketed:
    """Write a call. Keywords whose value is None are left out."""
    named = (around(f"{key}=", value) for key, value in keywords.items() if value is not None)
    return Bracketed(f"{function}(", [*arguments, *named], ")")


def list_of(items: Iterable[Code]) -> Bracketed:
    return Bracketed("[", list(items), "]")


def dict_of(entries: Mapping[str, Code]) -> Bracketed:
    return Bracketed("{", [around(f"{literal(k)}: ", v) for k, v in entries.items()], "}")


def lines_of(code: Code, indent: str = "") -> list[str]:
    if isinstance(code, str) or not code.items or len(f"{indent}{code}") <= LINE_COLUMNS:
        return [f"{indent}{code}".rstrip()]
    items = (lines_of(around("", item, ","), f"{indent}    ") for item in code.items)
    return [
        indent + code.opening,
        *(line for item in items for line in item),
        indent + code.closing,
    ]


def comment(text: str, indent: str = "") -> list[str]:
    lead = f"{indent}# "
    return textwrap.wrap(printable(text), LINE_COLUMNS, initial_indent=lead, subsequent_indent=lead)


def literal(value: str | bytes | bool | int | float) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    text = repr(value)
    if isinstance(value, str | bytes) and '"' not in text:
        prefix, _, rest = text.partition("'")
        return f'{prefix}"{rest[:-1]}"'
    return text.replace("e+", "e") if isinstance(value, float) else text


def array_literal(tensor: Tensor) -> str | None:
    """Write a small tensor as an expression, or return None if that would be long or inexact."""
    if len(tensor.data) > _MAX_ARRAY_BYTES:
        return None
    array, dtype = to_array(tensor), DTYPES[tensor.datatype]
    type_name = dtype.name if dtype.kind in "Ob" else f"np.{dtype.name}"
    if not array.size:
        return f"np.empty({array.shape}, {type_name})"
    values = array.reshape(-1).tolist()
    if dtype.kind == "f":
        # numpy prints the fewest digits that tell a value from the others of its own type.
        values = [float(str(value)) for value in array.flat]
    if dtype.kind == "O":
        values = list(map(_as_text, values))
    elif np.array(values, dtype).tobytes() != bytes(tensor.data):
        return None
    text = (
        f"np.array({_nested(np.array(values, object).reshape(array.shape).tolist())}, {type_name})"
    )
    return text if len(text) <= _MAX_ARRAY_COLUMNS else None


def _as_text(element: bytes) -> str | bytes:
    try:
        return element.decode()
    except UnicodeDecodeError:
        return element


def _nested(value: Any) -> str:
    return f"[{', '.join(map(_nested, value))}]" if isinstance(value, list) else literal(value)

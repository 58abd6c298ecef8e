"""Converts a literal to the type of its field, with advice when it cannot."""

import re
from collections.abc import Sequence
from typing import Any

from .. import schema
from ..schema import Field
from .tokens import Token

_INTEGER = re.compile(r"-?(?:(?P<hex>0[xX][0-9a-fA-F]{1,64})|(?P<octal>0[0-7]*)|[1-9][0-9]{0,64})")
_FLOAT = re.compile(
    r"(-?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf(?:inity)?|nan))f?",
    re.IGNORECASE | re.ASCII,
)
_ESCAPE = re.compile(rb"\\([0-7]{1,3}|[xX][0-9a-fA-F]{1,2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_SURROGATE_PAIR = re.compile(rb"\xed[\xa0-\xaf].\xed[\xb0-\xbf].")
_SIMPLE_ESCAPES = dict(zip(b"abfnrtv\\?'\"", b"\a\b\f\n\r\t\v\\?'\"", strict=True))
_BOOLEANS = {
    **dict.fromkeys(("true", "True", "t", "1"), True),
    **dict.fromkeys(("false", "False", "f", "0"), False),
}


class BadLiteralError(Exception):
    """A literal does not suit its field. `problem` follows the field's name in a sentence."""

    def __init__(self, problem: str, hint: str, meant: Any = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.hint = hint
        self.meant = meant  # This is the value that the author clearly wanted, or None.


def literal_value(tokens: Sequence[Token], field: Field) -> Any:
    """Convert adjacent strings, or a word that may have a minus sign. Raises BadLiteralError."""
    quoted = tokens[0].kind == "string"
    text = _join_strings(tokens) if quoted else "".join(token.text for token in tokens)
    if field.type == field.TYPE_STRING:
        if quoted:
            return text
        raise BadLiteralError(f"takes a string, but `{text}` has no quotes", f'write "{text}"')
    value = _unquoted_value(text, field)
    if quoted:
        raise BadLiteralError(f'cannot be the string "{text}"', f"write {text}, unquoted", value)
    return value


def _unquoted_value(text: str, field: Field) -> Any:
    if field.enum_type:
        return _enum(text, field)
    if field.type == field.TYPE_BOOL:
        if text in _BOOLEANS:
            return _BOOLEANS[text]
        meant = _BOOLEANS.get(text.lower())
        raise BadLiteralError(f"cannot be `{text}`", "write `true` or `false`", meant)
    if (allowed := schema.INTEGER_RANGES.get(field.type)) is None:
        if match := _FLOAT.fullmatch(text):
            return float(match[1])
        raise BadLiteralError(f"takes a number, not `{text}`", "write a number such as 0.5")
    number = _integer(text)
    if number is None:
        hint = "write digits alone, with no point, exponent, separator, unit or leading zero"
        if field.name in ("dims", "shape", "model_version") and not text[-1:].isdigit():
            hint = f"write -1 for {'the latest' if field.name == 'model_version' else 'any size'}"
        raise BadLiteralError(f"takes an integer, not `{text}`", hint)
    if number not in allowed:
        hint = f"write an integer from {allowed[0]} to {allowed[-1]}"
        raise BadLiteralError(f"cannot be {text}", hint)
    return number


def _integer(text: str) -> int | None:
    match = _INTEGER.fullmatch(text)
    return int(text, 16 if match["hex"] else 8 if match["octal"] else 10) if match else None


def _enum(text: str, field: Field) -> int:
    by_name = field.enum_type.values_by_name
    if text in by_name:
        return int(by_name[text].number)
    if (number := _integer(text)) is not None and any(
        value.number == number for value in field.enum_type.values
    ):
        return number
    meant = schema.intended_enum(text, field)
    hint = schema.enum_advice(text, field)
    raise BadLiteralError(f"cannot be `{text}`", hint, by_name[meant].number if meant else None)


def _join_strings(tokens: Sequence[Token]) -> str:
    try:
        parts = (token.text[1:-1].encode(errors="surrogateescape") for token in tokens)
        data = b"".join(_ESCAPE.sub(_unescape, part) for part in parts)
        return _SURROGATE_PAIR.sub(_join_surrogates, data).decode()
    except ValueError:
        hint = "save the file as UTF-8, and check any escapes in the string"
        raise BadLiteralError("holds text that is not UTF-8", hint) from None


def _unescape(match: re.Match[bytes]) -> bytes:
    code = match[1]
    if code[0] in _SIMPLE_ESCAPES:
        return bytes([_SIMPLE_ESCAPES[code[0]]])
    if code[0] in b"01234567":
        return bytes([int(code, 8) & 0xFF])
    if len(code) == 1:
        escape = match[0].decode(errors="replace")
        raise BadLiteralError(f"has the unknown escape `{escape}`", r"write a backslash as `\\`")
    number = int(code[1:], 16)
    if code[0] in b"xX":
        return bytes([number])
    return chr(min(number, 0x110000)).encode(errors="surrogatepass")


def _join_surrogates(match: re.Match[bytes]) -> bytes:
    halves = match[0].decode(errors="surrogatepass")
    return halves.encode("utf-16", errors="surrogatepass").decode("utf-16").encode()

"""Decodes JSON bodies in a small multiple of their size.

As Python objects, tiny lists and strings take up to thirty times the memory of their text. So in a
large body, tensor data stays as text (msgspec.Raw) until it is packed piece by piece, and the other
values are counted before they are built.
"""

import codecs
import re
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

import msgspec
from msgspec import Raw

from clearspan_engines.findings.finding import Fault

from ...transport.refusals import malformed
from ..inference import check_value_count
from ..offload import INLINE_BYTES
from .depth import check_depth
from .structure import count_keys, count_values, mask_strings

T = TypeVar("T")

_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_NON_FINITE = re.compile(rb"NaN|-Infinity|Infinity")
# This matches the start of an array or an object that has at least one member.
_NOT_EMPTY = re.compile(rb"[\[{]\s*+[^\]}]")
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode
_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode


def decode_document(body: bytes, decode: Callable[[bytes], T], max_depth: int) -> T:
    """Decode JSON as people send it: with a BOM, or with Python's NaN and Infinity."""
    try:
        if body.startswith(_UTF16_MARKS):  # PowerShell's `>` writes UTF-16.
            body = body.decode("utf-16").encode()
        check_depth(body, max_depth)
        try:
            return decode(body)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            body = _quote_non_finite(body.removeprefix(codecs.BOM_UTF8))
        return decode(body)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _refusal(error, is_empty=not body) from None


def read_typed(body: bytes, kind: type[T], max_depth: int) -> T:
    """Decode a body that holds no tensor data. Raises Fault."""

    def decode(text: bytes) -> T:
        check_value_count(count_values(text))
        return msgspec.json.decode(text, type=kind)

    return decode_document(body, decode, max_depth)


def read_fields(body: bytes, max_depth: int) -> dict[str, Any]:
    """Decode an object's members. In a large body, arrays and objects among them stay Raw."""
    decode = _decode_small if len(body) <= INLINE_BYTES else _decode_shallow
    return decode_document(body, decode, max_depth)


def read_nested_fields(value: Raw) -> dict[str, Any]:
    """Decode the members of an object that `read_fields` left Raw."""
    try:
        return _decode_shallow(bytes(value))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _refusal(error) from None


def is_raw_object(value: Any) -> TypeGuard[Raw]:
    return type(value) is Raw and memoryview(value)[0] == ord("{")


def build_values(fields: dict[str, Any]) -> dict[str, Any]:
    """Decode each field that is still Raw. Raises Fault if they hold too many values."""
    texts = {key: value for key, value in fields.items() if type(value) is Raw}
    check_value_count(count_values(b",".join(texts.values())))
    try:
        return fields | {key: msgspec.json.decode(text) for key, text in texts.items()}
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _refusal(error) from None


def compact(value: Raw) -> bytes:
    """Strip the whitespace from a value that goes to a model unparsed. Raises Fault."""
    try:
        # msgspec has not checked that the strings inside a Raw are UTF-8, so this decoding does.
        str(value, "utf-8")
        return msgspec.json.format(value, indent=-1)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _refusal(error) from None


def _decode_small(text: bytes) -> dict[str, Any]:
    try:
        return _decode_object(text)
    except msgspec.ValidationError:
        # A number may be out of range. The reader of its field names it, as in a large body.
        return _decode_shallow(text)


def _decode_shallow(text: bytes) -> dict[str, Any]:
    check_value_count(count_keys(text))
    return {
        key: raw if _NOT_EMPTY.match(memoryview(raw)) else msgspec.json.decode(raw)
        for key, raw in _decode_members(text).items()
    }


def _quote_non_finite(body: bytes) -> bytes:
    if b"NaN" not in body and b"Infinity" not in body:
        return body
    # `re.sub` would first list all the parts, at many times the size of the text.
    quoted, view, position = bytearray(), memoryview(body), 0
    for match in _NON_FINITE.finditer(mask_strings(body)):
        quoted += view[position : match.start()]
        quoted += b'"%b"' % match[0]
        position = match.end()
    quoted += view[position:]
    return bytes(quoted)


def _refusal(error: Exception, *, is_empty: bool = False) -> Fault:
    if isinstance(error, msgspec.ValidationError):
        hint = "see the KServe v2 protocol for this endpoint's fields"
        return malformed(f"the JSON body does not have the right form: {error}", hint)
    hint = "send UTF-8 JSON; binary tensors need the Inference-Header-Content-Length header"
    problem = "is empty" if is_empty else f"is not valid: {error}"
    return malformed(f"the JSON body {problem}", hint)

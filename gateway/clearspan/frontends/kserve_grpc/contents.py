"""Parses protobuf messages, and packs the typed contents of an input."""

import math
import struct
from typing import Any

from google.protobuf.message import DecodeError

from ...kserve import CONTENTS_FIELDS, pack_contents
from ...transport.refusals import malformed


def parse(message_type: Any, data: bytes | memoryview) -> Any:
    """Parse a protobuf message of the given class. Raises Fault."""
    try:
        return message_type.FromString(data)
    except DecodeError:
        message = f"the message of {len(data)} bytes is not a {message_type.__name__}"
        raise malformed(message, "check that the client was built from Triton's .proto") from None


def typed_contents(entry: Any) -> bytes:
    """Pack the `contents` field of an input into raw bytes. Raises Fault."""
    name, datatype = entry.name[:200], entry.datatype
    field = CONTENTS_FIELDS.get(datatype)
    values = getattr(entry.contents, field) if field else ()
    if len(values) != (expected := math.prod(entry.shape)):
        raise malformed(
            f"input `{name}` has {len(values)} values in {field or 'its contents'}, but its shape "
            f"{list(entry.shape)} takes {expected}",
            f"fill contents.{field}, or raw_input_contents" if field else "use raw_input_contents",
            expected_elements=expected,
            actual_elements=len(values),
        )
    try:
        return pack_contents(datatype, values)
    except struct.error:
        message = f"input `{name}` has a value that {datatype} cannot hold"
        hint = "check the datatype, and that each element is in its range"
        raise malformed(message, hint) from None

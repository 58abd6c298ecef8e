"""Reads the request of a management method into plain values."""

from types import SimpleNamespace
from typing import Any

from google.protobuf import symbol_database

from ...kserve import read_parameters
from ..inference import check_value_count
from .contents import parse

_TRACE_REQUEST = "inference.TraceSettingRequest"


def read_fields(type_name: str, data: bytes | memoryview) -> SimpleNamespace:
    """Return the message's fields as attributes, with each map as a dict. Raises Fault."""
    message = parse(symbol_database.Default().GetSymbol(type_name), data)
    fields = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        # A map is the only kind of field with a message type that a management request has.
        if field.message_type is not None:
            check_value_count(len(value))
            value = _read_lists(value) if type_name == _TRACE_REQUEST else read_parameters(value)
        fields[field.name] = value
    return SimpleNamespace(**fields)


def _read_lists(settings: Any) -> dict[str, list[str]]:
    check_value_count(sum(len(setting.value) for setting in settings.values()))
    return {key: list(setting.value) for key, setting in settings.items()}

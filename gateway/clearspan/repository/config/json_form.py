"""Converts a config to and from Triton's JSON form.

That is not protobuf's own mapping: 64-bit integers are numbers, and every scalar, list and map is
present even at its default, because models index `args["model_config"]` without looking first.
"""

import contextlib
import reprlib
from typing import Any

import numpy as np

from clearspan_engines.findings.catalogue.configs import CONFIG_SYNTAX
from clearspan_engines.findings.finding import Fault

from . import schema
from .schema import Field, FieldPath, Message, ModelConfig


def config_to_json(config: ModelConfig) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for field in config.DESCRIPTOR.fields:
        value = getattr(config, field.name)
        if schema.is_map(field):
            entry = field.message_type.fields_by_name["value"]
            document[field.name] = {str(key): _to_json(value[key], entry) for key in sorted(value)}
        elif schema.is_repeated(field):
            document[field.name] = [_to_json(item, field) for item in value]
        elif not field.has_presence or config.HasField(field.name):
            document[field.name] = _to_json(value, field)
    return document


def _to_json(value: Any, field: Field) -> Any:
    if field.message_type:
        return config_to_json(value)
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    if field.type == field.TYPE_FLOAT:
        return float(str(np.float32(value)))  # This gives 0.1, and not 0.10000000149011612.
    return value


def config_from_json(document: dict[str, Any]) -> ModelConfig:
    """Read Triton's JSON form or protobuf's. Raises Fault, naming the first bad field."""
    config = schema.empty_config()
    _fill(config, document, ())
    return config


def _fill(message: Message, document: Any, path: FieldPath) -> None:
    _require(document, dict, path, "an object")
    message.SetInParent()
    descriptor = message.DESCRIPTOR
    for name, value in document.items():
        field = descriptor.fields_by_name.get(name) or next(
            (known for known in descriptor.fields if known.json_name == name), None
        )
        if field is None:
            advice = schema.field_advice(str(name), descriptor)
            raise _fault((*path, name), "is not a known field", advice)
        if value is None:
            continue
        if rival := schema.conflicting_field(message, field):
            raise _fault((*path, name), f"cannot be set together with `{rival}`", "remove one")
        _fill_field(message, field, value, (*path, field.name))


def _fill_field(message: Message, field: Field, value: Any, path: FieldPath) -> None:
    target = getattr(message, field.name)
    if schema.is_map(field):
        _require(value, dict, path, "an object")
        key_field, value_field = field.message_type.fields
        for written_key, item in value.items():
            key = _scalar(written_key, key_field, path)
            if value_field.message_type:
                _fill(target[key], item, (*path, key))
            else:
                target[key] = _scalar(item, value_field, (*path, key))
    elif schema.is_repeated(field):
        _require(value, (list, tuple), path, "a list")
        for index, item in enumerate(value):
            if field.message_type:
                _fill(target.add(), item, (*path, index))
            else:
                target.append(_scalar(item, field, path))
    elif field.message_type:
        _fill(target, value, path)
    else:
        setattr(message, field.name, _scalar(value, field, path))


def _scalar(value: Any, field: Field, path: FieldPath) -> Any:
    if field.enum_type:
        for known in field.enum_type.values:
            if str(value).upper() in (known.name, str(known.number)):
                return known.number
        raise _fault(
            path, f"cannot be {reprlib.repr(value)}", schema.enum_advice(str(value), field)
        )
    if field.type == field.TYPE_STRING:
        _require(value, str, path, "a string")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise _fault(path, "is not valid Unicode", "remove the lone surrogate") from None
        return value
    if field.type == field.TYPE_BOOL:
        value = {"true": True, "false": False}.get(value, value) if type(value) is str else value
        _require(value, bool, path, "true or false")
        return value
    allowed = schema.INTEGER_RANGES.get(field.type)
    if isinstance(value, (int, float, str)) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            if allowed is None:
                return float(value)
            if int(value) in allowed and (isinstance(value, str) or int(value) == value):
                return int(value)
    wanted = "a number" if allowed is None else f"an integer from {allowed[0]} to {allowed[-1]}"
    raise _fault(path, f"is {reprlib.repr(value)}, not {wanted}", f"make it {wanted}")


def _require(value: Any, kind: type | tuple[type, ...], path: FieldPath, wanted: str) -> None:
    if not isinstance(value, kind):
        raise _fault(path, f"is {reprlib.repr(value)}, not {wanted}", f"make it {wanted}")


def _fault(path: FieldPath, problem: str, hint: str) -> Fault:
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:]
    subject = f"`{field}`" if field else "the config"
    return Fault(CONFIG_SYNTAX(f"{subject} {problem}", hint, field=field))

"""Builds JSON schemas: by hand, from msgspec structs, and from protobuf messages.

A schema with a `title` becomes one of the document's components, and so a class in a generated
client. No object is closed, because later releases may add fields.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from ....repository.config import schema as protobuf

Schema = dict[str, Any]

ANY: Schema = {}
BOOLEAN: Schema = {"type": "boolean"}
INTEGER: Schema = {"type": "integer", "format": "int64"}
NUMBER: Schema = {"type": "number"}
STRING: Schema = {"type": "string"}
OBJECT: Schema = {"type": "object"}
BYTES: Schema = {"type": "string", "format": "binary"}


def described(schema: Schema, description: str) -> Schema:
    return schema | {"description": description}


def text(description: str) -> Schema:
    return described(STRING, description)


def array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def one_of(values: Iterable[str]) -> Schema:
    return STRING | {"enum": list(values)}


def either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def nullable(schema: Schema) -> Schema:
    return either(schema, {"type": "null"})


def mapping(values: Schema) -> Schema:
    return OBJECT | {"additionalProperties": values}


def record(title: str, required: Schema, optional: Schema | None = None) -> Schema:
    """Make the schema of an object, from those of its required and its optional fields."""
    properties = required | (optional or {})
    return {"title": title, **OBJECT, "properties": properties, "required": list(required)}


def extended(title: str, base: Schema, required: Schema, optional: Schema | None = None) -> Schema:
    """Make the schema of an object that has the fields of `base`, and more."""
    schema = record(title, required, base["properties"] | (optional or {}))
    return schema | {"required": [*base["required"], *required]}


def from_struct(title: str, kind: type[msgspec.Struct], /, **finer: Schema) -> Schema:
    """Derive a schema from a struct. `finer` replaces those of fields that are typed loosely."""
    if unknown := finer.keys() - set(kind.__struct_fields__):
        raise KeyError(f"{kind.__name__} has no field {sorted(unknown)}")
    required: Schema = {}
    optional: Schema = {}
    for field in msgspec.structs.fields(kind):
        schema = finer[field.name] if field.name in finer else _from_type(field.type)
        (required if field.required else optional)[field.encode_name] = schema
    return record(title, required, optional)


def _from_type(kind: Any) -> Schema:
    schema = msgspec.json.schema(kind)
    if "$defs" in schema:
        raise TypeError(f"{kind} holds a struct, which needs a schema and a title of its own")
    return schema


def from_message(descriptor: Any) -> Schema:
    """Derive the schema of a protobuf message, in the JSON form that Triton gives it.

    Unlike protobuf's own form, it has 64-bit integers as numbers, and leaves out no default.
    """
    required: Schema = {}
    optional: Schema = {}
    for field in descriptor.fields:
        if protobuf.is_map(field):
            schema = mapping(_from_field(field.message_type.fields_by_name["value"]))
        else:
            schema = _from_field(field)
            schema = array(schema) if protobuf.is_repeated(field) else schema
        (optional if field.has_presence else required)[field.name] = schema
    return record(descriptor.full_name.removeprefix("inference."), required, optional)


def _from_field(field: protobuf.Field) -> Schema:
    if field.message_type:
        return from_message(field.message_type)
    if field.enum_type:
        return one_of(value.name for value in field.enum_type.values)
    if field.type in protobuf.INTEGER_RANGES:
        return INTEGER
    return {field.TYPE_BOOL: BOOLEAN, field.TYPE_STRING: STRING}.get(field.type, NUMBER)


def hoist(node: Any, components: dict[str, Schema]) -> Any:
    """Copy a part of the document, moving each schema that has a title into `components`."""
    if isinstance(node, list):
        return [hoist(item, components) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {key: hoist(value, components) for key, value in node.items()}
    if not isinstance(title := copy.get("title"), str):
        return copy
    if components.setdefault(title, copy) != copy:
        raise ValueError(f"two schemas have the title {title}")
    return {"$ref": f"#/components/schemas/{title}"}

"""What ModelConfig's schema allows, and advice for a name that it does not know."""

from collections.abc import Iterator
from functools import cache
from typing import Any, TypeAlias

from google.protobuf.descriptor import FieldDescriptor
from tritonclient.grpc import model_config_pb2

from clearspan_engines.findings.finding import name_list, near_match

# tritonclient has no type stubs, and descriptors' classes vary with protobuf's implementation.
ModelConfig: TypeAlias = Any
Message: TypeAlias = Any
Field: TypeAlias = Any
# A path holds field names, list positions and map keys, as in ("input", 0, "dims").
FieldPath: TypeAlias = tuple[str | int, ...]

INTEGER_RANGES = {
    FieldDescriptor.TYPE_INT32: range(-(2**31), 2**31),
    FieldDescriptor.TYPE_INT64: range(-(2**63), 2**63),
    FieldDescriptor.TYPE_UINT32: range(2**32),
    FieldDescriptor.TYPE_UINT64: range(2**64),
}
_TYPE_SYNONYMS = {
    "BYTES": "STRING",
    "STR": "STRING",
    "OBJECT": "STRING",
    "BOOLEAN": "BOOL",
    "HALF": "FP16",
    "FLOAT": "FP32",
    "DOUBLE": "FP64",
    "BFLOAT16": "BF16",
    **{f"FLOAT{bits}": f"FP{bits}" for bits in (16, 32, 64)},
}


def empty_config() -> ModelConfig:
    return model_config_pb2.ModelConfig()


def is_repeated(field: Field) -> bool:
    if hasattr(field, "is_repeated"):
        return bool(field.is_repeated)
    return bool(field.label == field.LABEL_REPEATED)  # protobuf 5 has no `is_repeated`.


def is_map(field: Field) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def type_name(data_type: int) -> str:
    """Return a type as a config spells it, such as TYPE_STRING."""
    return str(model_config_pb2.DataType.Name(data_type))


def protocol_type(data_type: int) -> str:
    """Return a type as the KServe protocol spells it, such as BYTES."""
    name = type_name(data_type).removeprefix("TYPE_")
    return "BYTES" if name == "STRING" else name


def conflicting_field(message: Message, field: Field) -> str | None:
    """Return the other field of this one's `oneof` that is already set, if there is one."""
    chosen = field.containing_oneof and message.WhichOneof(field.containing_oneof.name)
    return chosen if chosen and chosen != field.name else None


def intended_enum(word: str, field: Field) -> str | None:
    """Return the enum value that `word` clearly stands for, as FP32 does for TYPE_FP32."""
    bare = word.upper().removeprefix("TYPE_")
    bare = _TYPE_SYNONYMS.get(bare, bare)
    meant = [name for name in field.enum_type.values_by_name if f"_{name}".endswith(f"_{bare}")]
    return meant[0] if len(meant) == 1 else None


def enum_advice(word: str, field: Field) -> str:
    """Return the hint for a word that is not a value of the field's enum."""
    names = [name for name in field.enum_type.values_by_name if name != "TYPE_INVALID"]
    if meant := intended_enum(word, field):
        return f"write `{meant}`"
    guess = near_match(word, names)
    choices = f"the choices are {name_list(names, limit=16)}"
    return f"did you mean `{guess}`? Otherwise, {choices}" if guess else choices


def field_advice(name: str, descriptor: Any) -> str:
    """Return the hint for a field that the message `descriptor` does not have."""
    guess = near_match(name, descriptor.fields_by_name)
    if parents := parents_of(name):
        places = [
            f"inside `{'.'.join(parent)}`" if parent else "at the top level" for parent in parents
        ]
        move = f"`{name}` belongs {' or '.join(places[:3])}"
        return f"did you mean `{guess}`? {move}" if guess else move
    if guess:
        return f"did you mean `{guess}`?"
    return f"the fields here are {name_list(descriptor.fields_by_name, limit=30)}"


def parents_of(name: str) -> list[tuple[str, ...]]:
    """List the paths of the messages that have a field of this name, outermost first."""
    return sorted((path[:-1] for path in _all_paths() if path[-1] == name), key=len)


@cache
def _all_paths() -> list[tuple[str, ...]]:
    def below(descriptor: Any, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        for field in descriptor.fields:
            yield (*path, field.name)
            if field.message_type:
                yield from below(field.message_type, (*path, field.name))

    return list(below(empty_config().DESCRIPTOR, ()))


def dotted(path: FieldPath) -> str:
    """Return a path as messages show it, without list positions: `instance_group.count`."""
    return ".".join(part for part in path if isinstance(part, str))

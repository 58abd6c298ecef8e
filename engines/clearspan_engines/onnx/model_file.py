"""Reads the structure of an ONNX file, and skips its weights.

ONNX Runtime does not show a graph's nodes. The `onnx` package does, but it would be one more
dependency, and it would hold a second copy of the weights. So this reads Protocol Buffers' wire
format directly. The field numbers are those of onnx.proto. Subgraphs and functions are not read.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

Numbers = tuple[Any, ...]

# Anything larger is a weight or a subgraph, and not a shape, an axis or a switch.
_MAX_VALUE_BYTES = 512
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
# This maps the numbers of TensorProto's data types to `struct`'s formats.
_FORMATS = {1: "f", 6: "i", 7: "q", 9: "?", 10: "e", 11: "d"}


class UnreadableModel(ValueError):
    """The file is not an ONNX model, or is cut short."""


class OnnxNode(NamedTuple):
    """An operator. `attributes` has only those that are a few numbers."""

    operator: str
    domain: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Numbers]


@dataclass
class ModelFile:
    """The main graph. In a shape, -1 is a free dimension. A large constant has no numbers."""

    nodes: list[OnnxNode] = field(default_factory=list)
    inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)
    outputs: dict[str, tuple[int, ...]] = field(default_factory=dict)
    initializers: dict[str, Numbers] = field(default_factory=dict)
    external_files: set[str] = field(default_factory=set)


def graph_path(model_file: Path) -> Path:
    """Return the file with the graph. A model with external weights may be a folder."""
    return model_file / "model.onnx" if model_file.is_dir() else model_file


def read_model(path: Path) -> ModelFile:
    """Read a file's main graph. Raises OSError or UnreadableModel."""
    with path.open("rb") as stream:
        try:
            return _WireReader(stream).model(range(path.stat().st_size))
        except (struct.error, TypeError, AttributeError, IndexError) as error:
            raise UnreadableModel("a field has the wrong type") from error


class _WireReader:
    """Decodes messages, each of which is given as the range of its bytes in the file."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._model = ModelFile()

    def model(self, message: range) -> ModelFile:
        model, graphs = self._model, self._fields(message)[7]
        if not graphs:
            raise UnreadableModel("it has no graph")
        graph = self._fields(graphs[-1])
        model.nodes = [self._node(node) for node in graph[1]]
        model.initializers = dict(map(self._tensor, graph[5]))
        model.inputs = dict(map(self._value_info, graph[11]))
        model.outputs = dict(map(self._value_info, graph[12]))
        return model

    def _node(self, message: range) -> OnnxNode:
        fields = self._fields(message)
        small = (each for each in fields[5] if len(each) <= _MAX_VALUE_BYTES)
        return OnnxNode(
            operator=self._text(fields[4]),
            domain=self._text(fields[7]),
            name=self._text(fields[3]),
            inputs=tuple(self._text([each]) for each in fields[1]),
            outputs=tuple(self._text([each]) for each in fields[2]),
            attributes=dict(map(self._attribute, small)),
        )

    def _attribute(self, message: range) -> tuple[str, Numbers]:
        fields = self._fields(message)
        numbers = self._unpack(fields[2], "f") or self._integers(fields[3] + fields[8])
        return self._text(fields[1]), self._tensor(fields[5][-1])[1] if fields[5] else numbers

    def _tensor(self, message: range) -> tuple[str, Numbers]:
        fields = self._fields(message)
        for entry in map(self._fields, fields[13]):
            if self._text(entry[1]) == "location":
                self._model.external_files.add(self._text(entry[2]))
        name, layout = self._text(fields[8]), _FORMATS.get(fields[2][-1] if fields[2] else 0)
        if layout is None or len(message) > _MAX_VALUE_BYTES:
            return name, ()
        packed = self._unpack(fields[9] or fields[4] or fields[10], layout)
        return name, packed or self._integers(fields[7] or fields[5])

    def _value_info(self, message: range) -> tuple[str, tuple[int, ...]]:
        fields = inner = self._fields(message)
        for number in (2, 1, 2):  # The path is `type`, `tensor_type`, `shape`.
            inner = self._fields(inner[number][-1] if inner[number] else range(0))
        sizes = (self._integers(self._fields(dimension)[1]) for dimension in inner[1])
        return self._text(fields[1]), tuple(max(size[-1], -1) if size else -1 for size in sizes)

    def _fields(self, message: range) -> dict[int, list[Any]]:
        """Return the values of each field: an integer for a varint, and otherwise a range."""
        fields: dict[int, list[Any]] = defaultdict(list)
        position = message.start
        while position < message.stop:
            self._stream.seek(position)
            number, wire_type = divmod(self._varint(), 8)
            if wire_type == _VARINT:
                fields[number].append(self._varint())
                position = self._stream.tell()
                continue
            size = self._varint() if wire_type == _LENGTH_DELIMITED else _FIXED_SIZES.get(wire_type)
            start = self._stream.tell()
            if size is None or not number or start + size > message.stop:
                raise UnreadableModel("it is cut short, or is not an ONNX model")
            position = start + size
            fields[number].append(range(start, position))
        return fields

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if not (byte := self._stream.read(1)):
                break
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise UnreadableModel("it is cut short, or is not an ONNX model")

    def _integers(self, values: list[Any]) -> Numbers:
        """Decode a repeated field of signed integers, whether it is packed or not."""
        unsigned = (number for value in values for number in self._varints(value))
        return tuple(number - (1 << 64) if number >> 63 else number for number in unsigned)

    def _varints(self, value: int | range) -> Iterator[int]:
        if isinstance(value, int):
            yield value
            return
        self._stream.seek(value.start)
        while self._stream.tell() < value.stop:
            yield self._varint()

    def _unpack(self, parts: list[range], layout: str) -> Numbers:
        data = b"".join(map(self._bytes, parts))
        return tuple(number for (number,) in struct.iter_unpack(f"<{layout}", data))

    def _text(self, values: list[range]) -> str:
        return self._bytes(values[-1]).decode(errors="replace") if values else ""

    def _bytes(self, part: range) -> bytes:
        self._stream.seek(part.start)
        return self._stream.read(len(part))

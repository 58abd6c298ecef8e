"""Writes the tiny ONNX model in protobuf's wire format, since `onnx` is not a dependency.

The numbers are those of the fields in onnx.proto.
"""

from collections.abc import Mapping, Sequence

_IR_VERSION, _OPSET, _FLOAT = 8, 17, 1


def onnx_file(inputs: Mapping[str, Sequence[int]], result_shape: Sequence[int]) -> bytes:
    """Return a model in which `result` is relu(conv(image, kernel)) @ matrix."""
    graph = b"".join(
        (
            _field(1, _node("Conv", ("image", "kernel"), "convolved")),
            _field(1, _node("Relu", ("convolved",), "rectified")),
            _field(1, _node("MatMul", ("rectified", "matrix"), "result")),
            _field(2, "tiny"),
            *(_field(11, _value_info(name, shape)) for name, shape in inputs.items()),
            _field(12, _value_info("result", result_shape)),
        )
    )
    return _field(1, _IR_VERSION) + _field(7, graph) + _field(8, _field(2, _OPSET))


def _node(operator: str, inputs: Sequence[str], output: str) -> bytes:
    return b"".join(_field(1, name) for name in inputs) + _field(2, output) + _field(4, operator)


def _value_info(name: str, shape: Sequence[int]) -> bytes:
    dimensions = b"".join(_field(1, _field(1, size)) for size in shape)
    return _field(1, name) + _field(2, _field(1, _field(1, _FLOAT) + _field(2, dimensions)))


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)

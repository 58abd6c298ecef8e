"""Reads a TorchScript graph or an exported program as one flat list of ATen operator calls."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_PLAIN_TYPES = ("BoolType", "IntType", "FloatType", "NoneType", "ListType", "StringType")


class Computed(NamedTuple):
    """Stands for an argument that is known only at run time."""

    name: str


class AtenCall(NamedTuple):
    """A call such as `dropout`. `arguments` are by the schema's names, and in its order."""

    operator: str
    arguments: dict[str, Any]
    outputs: tuple[str, ...]
    module: str = ""  # This is the submodule's path, if the file records it.


class Program(NamedTuple):
    """What `forward` does. `inputs` maps its arguments to their names among the calls.

    `results` has the names of what it returns, by position or by key. `fixed_rows` has the
    arguments whose first dimension cannot vary.
    """

    calls: list[AtenCall]
    inputs: dict[str, str]
    results: dict[int | str, str]
    fixed_rows: dict[str, int]


def scripted_program(graph: Any, arguments: Sequence[str]) -> Program:
    """Read an inlined TorchScript graph."""
    names = [value.debugName() for value in graph.inputs()][1:]  # The first is `self`.
    inputs = dict(zip(arguments, names, strict=False))
    return Program(list(_scripted_calls(graph)), inputs, _results(next(graph.outputs())), {})


def exported_program(exported: Any, arguments: Sequence[str]) -> Program:
    """Read an ExportedProgram. Export checks inner shapes itself, so only inputs can be fixed."""
    graphs = [each.graph for each in exported.graph_module.modules() if hasattr(each, "graph")]
    nodes = [node for graph in graphs for node in graph.nodes if hasattr(node.target, "_schema")]
    fixed_rows = {}
    for node in exported.graph.nodes:
        shape = getattr(node.meta.get("val"), "shape", ())
        if node.name in arguments and shape and isinstance(shape[0], int):
            fixed_rows[node.name] = shape[0]
    return Program(list(map(_exported_call, nodes)), {}, {}, fixed_rows)


def _exported_call(node: Any) -> AtenCall:
    schema = node.target._schema
    names = (argument.name for argument in schema.arguments)
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    arguments = {
        name: Computed(value.name) if hasattr(value, "users") else value
        for name, value in given.items()
    }
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return AtenCall(
        _plain_name(schema.name), arguments, (node.name,), modules[-1] if modules else ""
    )


def _scripted_calls(block: Any) -> Iterator[AtenCall]:
    """Yield the calls that always run. A branch, such as `if self.training`, may guard others."""
    for node in block.nodes():
        kind, outputs = node.kind(), tuple(value.debugName() for value in node.outputs())
        if kind == "prim::If" and isinstance(condition := _value(node.input()), bool):
            taken = list(node.blocks())[0 if condition else 1]
            yield from _scripted_calls(taken)
            for inner, outer in zip(taken.outputs(), outputs, strict=True):
                yield AtenCall("alias", {"self": Computed(inner.debugName())}, (outer,))
        elif kind == "prim::ListUnpack":
            yield AtenCall("alias", {"self": _value(node.input())}, outputs)
        elif kind.startswith("aten::"):
            values = map(_value, node.inputs())
            arguments = dict(zip(_argument_names(node.schema()), values, strict=False))
            yield AtenCall(_plain_name(kind), arguments, outputs)


def _argument_names(schema: str) -> list[str]:
    """Take the names from a schema such as `aten::mean(Tensor self, int[1]? dim=[], *, ...)`."""
    declared = schema.partition("(")[2].rpartition(") -> ")[0].split(", ")
    words = (each.partition("=")[0].split() for each in declared)
    return [each[-1] for each in words if len(each) > 1]


def _value(value: Any) -> Any:
    node = value.node()
    if node.kind() == "prim::ListConstruct":
        return [_value(item) for item in node.inputs()]
    if node.kind() == "prim::Constant" and value.type().kind() in _PLAIN_TYPES:
        return value.toIValue()
    return Computed(value.debugName())


def _results(returned: Any) -> dict[int | str, str]:
    node = returned.node()
    parts = list(node.inputs())
    if node.kind() == "prim::DictConstruct":
        pairs = zip(parts[::2], parts[1::2], strict=True)
        return {str(key.toIValue()): value.debugName() for key, value in pairs}
    if node.kind() not in ("prim::TupleConstruct", "prim::ListConstruct"):
        parts = [returned]
    return {position: value.debugName() for position, value in enumerate(parts)}


def _plain_name(qualified: str) -> str:
    """Return `relu` for `aten::relu`, and for its in-place form `aten::relu_`."""
    return qualified.rpartition("::")[2].strip("_")

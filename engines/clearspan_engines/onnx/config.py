"""Completes a config from the graph of an ONNX model, and compares the two."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..sdk import Shape, Signature, TensorSpec, describe, fits, name_list, near_match
from ..sdk.ragged import RaggedBatching, ragged_inputs
from ..sdk.server_tensors import sequence_outputs, supplied_inputs

_DATATYPES = {
    "float": "FP32",
    "float16": "FP16",
    "double": "FP64",
    "bfloat16": "BF16",
    "string": "BYTES",
}
_TENSOR = re.compile(r"(?:optional\()?tensor\((\w+)\)+")
_DEFAULT_MAX_BATCH_SIZE = 4  # This is Triton's default.
_SCHEDULERS = ("dynamic_batching", "sequence_batching")
_ROWLESS_HINTS = {
    "input": "if it takes the requests' elements end to end, give it `allow_ragged_batch: true`",
    "output": "if it has the requests' elements end to end, make it a `batch_output`",
}


class GraphTensor(NamedTuple):
    """The type and shape of an input or output of the graph. A free dimension is -1."""

    datatype: str
    shape: Shape


class Graph(NamedTuple):
    """A graph's tensors. `optional` has the inputs that may be left out, and initializers."""

    inputs: dict[str, GraphTensor]
    outputs: dict[str, GraphTensor]
    optional: dict[str, GraphTensor]


class Disagreement(NamedTuple):
    """A difference between the config and the graph, which fails the load."""

    message: str
    hint: str
    tensor: str
    where: str = ""


def read_graph(session: Any) -> Graph:
    """Read a session's tensors, except sequences and maps, which the protocol cannot carry."""

    def tensors(arguments: Any) -> dict[str, GraphTensor]:
        return {
            argument.name: GraphTensor(
                _DATATYPES.get(kind[1], kind[1].upper()),
                tuple(size if isinstance(size, int) else -1 for size in argument.shape),
            )
            for argument in arguments
            if (kind := _TENSOR.fullmatch(argument.type))
        }

    optional = [each for each in session.get_inputs() if each.type.startswith("optional")]
    required = [each for each in session.get_inputs() if not each.type.startswith("optional")]
    optional += session.get_overridable_initializers()
    return Graph(tensors(required), tensors(session.get_outputs()), tensors(optional))


def complete(config: dict[str, Any], graph: Graph) -> dict[str, Any]:
    """Fill in the tensors, types and dims that a config leaves out."""
    written = config["input"] + config["output"]
    if config["input"] and config["output"] and all(map(_is_whole, written)):
        return config
    tensors = {"input": graph.inputs, "output": graph.outputs}
    unseen_by_clients = {*supplied_inputs(config), *sequence_outputs(config)}
    if not config["max_batch_size"] and _means_to_batch(config, tensors):
        config["max_batch_size"] = _DEFAULT_MAX_BATCH_SIZE
        if not any(scheduler in config for scheduler in _SCHEDULERS):
            config["dynamic_batching"] = {}
    scattered = RaggedBatching(config).scattered
    for kind, declared in tensors.items():
        names = [name for name in declared if name not in unseen_by_clients]
        config[kind] = config[kind] or [{"name": name} for name in names]
        for tensor in config[kind]:
            if in_graph := declared.get(tensor["name"]) or graph.optional.get(tensor["name"]):
                is_flat = tensor.get("allow_ragged_batch") and len(in_graph.shape) == 1
                has_rows = not is_flat and tensor["name"] not in scattered
                _fill(tensor, in_graph, config["max_batch_size"] > 0 and has_rows)
    return config


def flat_inputs(config: dict[str, Any], graph: Graph) -> set[str]:
    """Return the ragged inputs that the graph takes in one dimension."""
    ragged = ragged_inputs(config) if config["max_batch_size"] else set()
    return {name for name in ragged & graph.inputs.keys() if len(graph.inputs[name].shape) == 1}


def _is_whole(tensor: dict[str, Any]) -> bool:
    return bool(tensor["dims"]) and tensor["data_type"] != "TYPE_INVALID"


def _means_to_batch(config: dict[str, Any], tensors: dict[str, dict[str, GraphTensor]]) -> bool:
    """Return whether every tensor starts with a free dimension that no written `dims` includes."""
    return all(
        in_graph.shape[:1] == (-1,)
        for declared in tensors.values()
        for in_graph in declared.values()
    ) and all(
        len(tensor["dims"]) in (0, len(declared[tensor["name"]].shape) - 1)
        and "reshape" not in tensor
        for kind, declared in tensors.items()
        for tensor in config[kind]
        if tensor["name"] in declared
    )


def _fill(tensor: dict[str, Any], in_graph: GraphTensor, batched: bool) -> None:
    if tensor.get("data_type", "TYPE_INVALID") == "TYPE_INVALID":
        tensor["data_type"] = _config_type(in_graph.datatype)
    if not tensor.get("dims"):
        tensor["dims"] = list(in_graph.shape[batched:])
        if not tensor["dims"]:  # A config cannot have empty dims.
            tensor |= {"dims": [1], "reshape": {"shape": []}}


def _config_type(datatype: str) -> str:
    return f"TYPE_{datatype.replace('BYTES', 'STRING')}"


def disagreements(
    signature: Signature, graph: Graph, supplied: set[str], ragged: RaggedBatching
) -> Iterator[Disagreement]:
    """Compare the config with the graph. `supplied` names the inputs that the server adds."""
    inputs = signature.inputs | {
        name: TensorSpec(
            name, each.datatype, (-1, -1) if each.kind == "BATCH_ITEM_SHAPE" else (-1,)
        )
        for name, each in ragged.batch_inputs.items()
    }
    # The graph's shape of these is not their shape in the config.
    unshaped = {"input": {*ragged.flattened, *ragged.batch_inputs}, "output": {*ragged.scattered}}
    is_ragged = bool(ragged.flattened or ragged.batch_inputs or ragged.scattered)
    for kind, specs, tensors in (
        ("input", inputs, graph.inputs | graph.optional),
        ("output", signature.outputs, graph.outputs),
    ):
        for spec in specs.values():
            if spec.name in unshaped[kind] and spec.name in tensors:
                problem = _compare_ragged(
                    kind, spec, tensors[spec.name], spec.name in ragged.flattened
                )
            else:
                problem = _compare(kind, spec, tensors, signature.max_batch_size > 0)
                if problem and is_ragged and _lacks_rows(spec, tensors.get(spec.name)):
                    problem = problem[0], _ROWLESS_HINTS[kind]
            if problem:
                yield Disagreement(*problem, spec.name, spec.where)
    for name in sorted(graph.inputs.keys() - signature.inputs.keys() - supplied):
        message = f"the ONNX graph needs the input `{name}`, which the config lacks"
        datatype, shape = graph.inputs[name]
        dims = list(shape[signature.max_batch_size > 0 :])
        hint = f"declare it with `data_type: {_config_type(datatype)}`"
        hint += f" and `dims: {dims}`" if dims else ""
        hint += ", or as a `batch_input` if it describes the batch" if is_ragged else ""
        yield Disagreement(message, hint, name)


def _lacks_rows(spec: TensorSpec, in_graph: GraphTensor | None) -> bool:
    """Say whether the graph's tensor matches the config's, except that it has no batch axis."""
    return in_graph == GraphTensor(spec.datatype, spec.shape[1:])


def _compare_ragged(
    kind: str, spec: TensorSpec, in_graph: GraphTensor, is_flattened: bool
) -> tuple[str, str] | None:
    """Compare a flattened input, a batch input or a batch output, whose layout is the batch's."""
    shape = (-1,) if is_flattened else spec.shape
    subject = f"{kind} `{spec.name}` is {describe(*in_graph)} in the ONNX graph"
    if in_graph.datatype != spec.datatype:
        hint = "give the graph and the config one type; a `batch_input` must be INT32 or FP32"
        return f"{subject}, but {spec.datatype} in the config", hint
    if kind == "input" and in_graph.shape and not fits(shape, in_graph.shape):
        hint = "export the graph with that shape; to batch it as it is, use CLEARSPAN_PAD instead"
        return f"{subject}, but a ragged batch gives it the shape {list(shape)}", hint
    return None


def _compare(
    kind: str, spec: TensorSpec, tensors: dict[str, GraphTensor], batched: bool
) -> tuple[str, str] | None:
    in_graph = tensors.get(spec.name)
    if in_graph is None:
        meant = near_match(spec.name, tensors)
        return (
            f"the ONNX graph has no {kind} `{spec.name}`; it has {name_list(tensors)}",
            f"rename it to `{meant}`" if meant else "use one of the graph's names",
        )
    shape = spec.model_shape
    # ONNX Runtime gives an unknown rank as an empty shape.
    if in_graph.datatype == spec.datatype and (not in_graph.shape or fits(shape, in_graph.shape)):
        return None
    return (
        f"{kind} `{spec.name}` is {describe(spec.datatype, shape)} in the config, but "
        f"{describe(*in_graph)} in the ONNX graph",
        _matching_hint(spec.datatype, shape, in_graph, batched),
    )


def _matching_hint(datatype: str, shape: Shape, in_graph: GraphTensor, batched: bool) -> str:
    """Say what to write in the config so that a tensor matches the graph."""
    if datatype != in_graph.datatype:
        return f"write `data_type: {_config_type(in_graph.datatype)}`"
    if not batched:
        hint = f"write `dims: {list(in_graph.shape)}`"
        lacks_batch = in_graph.shape[0] == -1 and fits(shape, in_graph.shape[1:])
        return f"{hint}, or set `max_batch_size` above 0" if lacks_batch else hint
    if in_graph.shape[0] != -1 and fits(shape[1:], in_graph.shape):
        return "set `max_batch_size: 0`, since the graph has no free batch dimension"
    dims = list(in_graph.shape[1:])
    written = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"
    return f"write `{written}`; `max_batch_size` above 0 puts a -1 in front of that"

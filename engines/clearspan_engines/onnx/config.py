"""Holds a config up against the graph of an ONNX model."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..sdk import Shape, Signature, TensorSpec, describe, fits, name_list, near_match
from ..sdk.tensor_engine import sequence_inputs, sequence_outputs

_DATATYPES = {
    "float": "FP32",
    "float16": "FP16",
    "double": "FP64",
    "bfloat16": "BF16",
    "string": "BYTES",
}
_TENSOR = re.compile(r"(?:optional\()?tensor\((\w+)\)+")
_DEFAULT_MAX_BATCH_SIZE = 4  # Triton's
_SCHEDULERS = ("dynamic_batching", "sequence_batching")


class GraphTensor(NamedTuple):
    datatype: str
    shape: Shape


class Graph(NamedTuple):
    inputs: dict[str, GraphTensor]
    outputs: dict[str, GraphTensor]
    optional: dict[
        str, GraphTensor
    ]  # inputs that may be left out, and initializers that may be replaced


class Disagreement(NamedTuple):
    message: str
    hint: str
    tensor: str
    where: str = ""


def read_graph(session: Any) -> Graph:
    """Its tensors. Sequences and maps are left out, since the protocol cannot carry them."""

    def ports(arguments: Any) -> dict[str, GraphTensor]:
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
    return Graph(ports(required), ports(session.get_outputs()), ports(optional))


def complete(config: dict[str, Any], graph: Graph) -> dict[str, Any]:
    """Fill in the tensors, types and dims that a config leaves out."""
    written = config["input"] + config["output"]
    if config["input"] and config["output"] and all(map(_is_whole, written)):
        return config
    ports = {"input": graph.inputs, "output": graph.outputs}
    unseen_by_clients = {*sequence_inputs(config), *sequence_outputs(config)}
    if not config["max_batch_size"] and _means_to_batch(config, ports):
        config["max_batch_size"] = _DEFAULT_MAX_BATCH_SIZE
        if not any(scheduler in config for scheduler in _SCHEDULERS):
            config["dynamic_batching"] = {}
    for kind, declared in ports.items():
        names = [name for name in declared if name not in unseen_by_clients]
        config[kind] = config[kind] or [{"name": name} for name in names]
        for tensor in config[kind]:
            if port := declared.get(tensor["name"]) or graph.optional.get(tensor["name"]):
                _fill(tensor, port, config["max_batch_size"] > 0)
    return config


def _is_whole(tensor: dict[str, Any]) -> bool:
    return bool(tensor["dims"]) and tensor["data_type"] != "TYPE_INVALID"


def _means_to_batch(config: dict[str, Any], ports: dict[str, dict[str, GraphTensor]]) -> bool:
    """Every tensor starts with a free dimension, and no written `dims` includes it."""
    return all(
        port.shape[:1] == (-1,) for declared in ports.values() for port in declared.values()
    ) and all(
        len(tensor["dims"]) in (0, len(declared[tensor["name"]].shape) - 1)
        and "reshape" not in tensor
        for kind, declared in ports.items()
        for tensor in config[kind]
        if tensor["name"] in declared
    )


def _fill(tensor: dict[str, Any], port: GraphTensor, batched: bool) -> None:
    if tensor.get("data_type", "TYPE_INVALID") == "TYPE_INVALID":
        tensor["data_type"] = f"TYPE_{port.datatype.replace('BYTES', 'STRING')}"
    if not tensor.get("dims"):
        tensor["dims"] = list(port.shape[batched:])
        if not tensor["dims"]:  # a config cannot have empty dims
            tensor |= {"dims": [1], "reshape": {"shape": []}}


def disagreements(signature: Signature, graph: Graph, supplied: set[str]) -> Iterator[Disagreement]:
    """`supplied` names the inputs that the scheduler adds: controls and state."""
    for kind, specs, ports in (
        ("input", signature.inputs, graph.inputs | graph.optional),
        ("output", signature.outputs, graph.outputs),
    ):
        for spec in specs.values():
            if problem := _compare(kind, spec, ports):
                yield Disagreement(*problem, spec.name, spec.where)
    for name in sorted(graph.inputs.keys() - signature.inputs.keys() - supplied):
        message = f"the ONNX graph needs the input `{name}`, which the config lacks"
        yield Disagreement(message, f"declare it as {describe(*graph.inputs[name])}", name)


def _compare(kind: str, spec: TensorSpec, ports: dict[str, GraphTensor]) -> tuple[str, str] | None:
    port = ports.get(spec.name)
    if port is None:
        meant = near_match(spec.name, ports)
        return (
            f"the ONNX graph has no {kind} `{spec.name}`; it has {name_list(ports)}",
            f"rename it to `{meant}`" if meant else "use one of the graph's names",
        )
    shape = spec.shape if spec.reshape is None else spec.reshape
    # ONNX Runtime gives an unknown rank as an empty shape.
    if port.datatype == spec.datatype and (not port.shape or fits(shape, port.shape)):
        return None
    return (
        f"{kind} `{spec.name}` is {describe(spec.datatype, shape)} in the config, but "
        f"{describe(*port)} in the ONNX graph",
        "match the graph; `max_batch_size` above 0 puts a -1 in front of `dims`",
    )

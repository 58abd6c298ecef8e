"""Reads an ONNX file against its config, at load and for `clearspan check`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..sdk.batch_flow import fixed_reshapes, reshape_flaws
from ..sdk.inspection import CannotInspect, Flaw, fixed_input_flaws, input_ranks, training_flaws
from ..sdk.server_tensors import supplied_inputs
from .config import Graph, GraphTensor, complete
from .constants import constants_of
from .model_file import ModelFile, UnreadableModel, graph_path, read_model
from .steps import step_of
from .training import training_operations


def inspect_file(name: str, file: Path, config: dict[str, Any], *, completes: bool) -> list[Flaw]:
    """Return a file's flaws, with no need for ONNX Runtime. Raises CannotInspect."""
    try:
        model = read_model(graph_path(file))
    except UnreadableModel as error:
        raise CannotInspect(str(error)) from None
    if completes:
        config = complete(config, _shapes_of(model))
    return list(find_flaws(name, model, config))


def find_flaws(name: str, model: ModelFile, config: dict[str, Any]) -> Iterator[Flaw]:
    """Yield the flaws of a graph under its final config."""
    ranks = input_ranks(config)
    constants = constants_of(model, {*ranks, *supplied_inputs(config)})
    yield from training_flaws(name, list(training_operations(model, constants)))
    if (max_batch_size := config["max_batch_size"]) <= 1:
        return
    shapes = {tensor: shape for tensor in ranks if (shape := model.inputs.get(tensor))}
    if rows := {tensor: shape[0] for tensor, shape in shapes.items() if shape[0] > 0}:
        remedy = "export it with that dimension free, through `dynamic_axes` or `dynamic_shapes`"
        yield from fixed_input_flaws(name, rows, max_batch_size, remedy)
        return
    steps = filter(None, (step_of(node, constants) for node in model.nodes))
    outputs = [output["name"] for output in config["output"]]
    yield from reshape_flaws(name, fixed_reshapes(steps, ranks, outputs), max_batch_size)


def _shapes_of(model: ModelFile) -> Graph:
    """Describe the graph for completing a config. Only its batch size and dims will be used."""

    def tensors(shapes: dict[str, tuple[int, ...]]) -> dict[str, GraphTensor]:
        return {name: GraphTensor("INVALID", shape) for name, shape in shapes.items()}

    inputs = tensors(model.inputs)
    optional = {name: inputs.pop(name) for name in model.initializers if name in inputs}
    return Graph(inputs, tensors(model.outputs), optional)

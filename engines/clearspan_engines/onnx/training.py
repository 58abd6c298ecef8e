"""Finds the operators of an ONNX graph that are fixed in training mode."""

from collections.abc import Iterator, Mapping

from ..sdk.inspection import TrainingOperation
from .model_file import ModelFile, Numbers, OnnxNode


def training_operations(
    model: ModelFile, constants: Mapping[str, Numbers]
) -> Iterator[TrainingOperation]:
    for node in model.nodes:
        if node.domain not in ("", "ai.onnx"):
            continue
        name = node.name or node.operator
        if node.operator == "Dropout" and _drops(node, constants):
            yield TrainingOperation("dropout", name)
        elif node.operator == "BatchNormalization" and _ignores_learned_mean(node, constants):
            yield TrainingOperation("normalization", name)


def _drops(node: OnnxNode, constants: Mapping[str, Numbers]) -> bool:
    _, ratio, training_mode = (*node.inputs, "", "", "")[:3]
    return any(constants.get(training_mode, ())) and constants.get(ratio) != (0,)


def _ignores_learned_mean(node: OnnxNode, constants: Mapping[str, Numbers]) -> bool:
    # Before opset 14, asking for the statistics as outputs is what selects training mode.
    trains = any(node.attributes.get("training_mode", ())) or any(node.outputs[1:])
    # A layer that keeps no running statistics computes them in either mode.
    return trains and any(mean in constants for mean in node.inputs[3:4])

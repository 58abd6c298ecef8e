"""Finds the calls that are fixed in training mode, which `eval()` at load cannot change."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..sdk.inspection import TrainingOperation
from .operators import AtenCall, Computed

_RECURRENT = ("gru", "lstm", "rnn_relu", "rnn_tanh")


def training_operations(calls: Sequence[AtenCall]) -> Iterator[TrainingOperation]:
    # Adaptive instance normalization, as in style transfer, calls batch normalization in training
    # mode on purpose. It passes a dummy mean that is repeated for each row, and learns none.
    repeated = [Computed(call.outputs[0]) for call in calls if call.operator == "repeat"]
    for call in calls:
        if call.arguments.get("running_mean") in repeated:
            continue
        if _drops(call.operator, call.arguments):
            yield TrainingOperation("dropout", call.module or call.operator)
        elif _ignores_learned_mean(call.operator, call.arguments):
            yield TrainingOperation("normalization", call.module or call.operator)


def _drops(operator: str, arguments: dict[str, Any]) -> bool:
    # Attention operators have no `train` argument, so any dropout rate above 0 takes effect.
    if "attention" in operator:
        return _exceeds(arguments.get("dropout_p"), 0)
    if arguments.get("train") is not True:
        return False
    if operator in _RECURRENT:  # These apply dropout only between their layers.
        return _exceeds(arguments.get("dropout"), 0) and _exceeds(arguments.get("num_layers"), 1)
    # A scripted module may read its rate from an attribute, which counts as a rate above zero.
    return "dropout" in operator and arguments.get("p") != 0


def _ignores_learned_mean(operator: str, arguments: dict[str, Any]) -> bool:
    trains = arguments.get("training", arguments.get("use_input_stats")) is True
    # A layer that keeps no running statistics computes them in either mode.
    return "_norm" in operator and trains and arguments.get("running_mean") is not None


def _exceeds(value: Any, bound: int) -> bool:
    return isinstance(value, (int, float)) and value > bound

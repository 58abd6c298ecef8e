"""Names the tensors that pass between the server and a model, and that clients do not send."""

from typing import Any

from .ragged import RaggedBatching


def sequence_states(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the config's `state` entries, each of which pairs an input with an output."""
    return list(config.get("sequence_batching", {}).get("state", ()))


def supplied_inputs(config: dict[str, Any]) -> list[str]:
    """Return the inputs that the server adds: a sequence's controls, its state, batch inputs."""
    sequences = config.get("sequence_batching", {})
    controls = [control["name"] for control in sequences.get("control_input", ())]
    states = [state["input_name"] for state in sequence_states(config)]
    return [*controls, *states, *RaggedBatching(config).batch_inputs]


def sequence_outputs(config: dict[str, Any]) -> list[str]:
    """Return the outputs that the server keeps as a sequence's state."""
    return [state["output_name"] for state in sequence_states(config)]

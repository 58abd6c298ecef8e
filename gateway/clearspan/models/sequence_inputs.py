"""Explains a tensor that a caller sent in place of a sequence's request parameters."""

from typing import Any

from clearspan_engines.protocol.signature import Signature

_PARAMETERS = "`sequence_id`, `sequence_start` and `sequence_end`"
_SET_PARAMETERS = f"leave the tensor out, and set the request parameters {_PARAMETERS}"
_PARAMETER_NAMES = ("sequence_id", "sequence_start", "sequence_end", "correlation_id")
# Triton's documentation gives the controls these names, and most configs copy them.
_USUAL_CONTROLS = ("START", "END", "READY", "CORRID")


class SequenceSignature(Signature, frozen=True):
    """The signature of a model that batches sequences, with the inputs that the server makes."""

    control_inputs: tuple[str, ...] = ()
    state_inputs: tuple[str, ...] = ()


def with_sequence_inputs(signature: Signature, settings: Any) -> SequenceSignature:
    """Add the names from a config's `sequence_batching` to its signature."""
    return SequenceSignature(
        **{field: getattr(signature, field) for field in Signature.__struct_fields__},
        control_inputs=tuple(control.name for control in settings.control_input),
        state_inputs=tuple(state.input_name for state in settings.state),
    )


def sequence_hint(signature: Signature, name: str, near_match: str | None) -> str | None:
    """Return the hint for an input that the model lacks, if it is a sequence's control or state.

    `near_match` is a real input with a similar name, which is likelier than a guessed control.
    """
    if isinstance(signature, SequenceSignature):
        if name in signature.control_inputs:
            return f"the server makes the control `{name}`: {_SET_PARAMETERS}"
        if name in signature.state_inputs:
            return f"the server keeps the state `{name}` between requests: {_SET_PARAMETERS}"
    # An ensemble or a remote model does not know the controls of the model behind it.
    if not near_match and (name.lower() in _PARAMETER_NAMES or name in _USUAL_CONTROLS):
        return f"if it is meant to control a sequence, {_SET_PARAMETERS}"
    return None

"""The output tensors and the files of a language model, which the gateway knows too."""

from ..checks.model_json import COMMAND_LINE, LISTENER_KEYS, ModelJson, as_flag
from ..protocol.llm import OUTPUTS, UNFINISHED
from ..protocol.openai import EVENT_STREAM, HARMLESS_OPTIONS, NO_OP_VALUES, OPENAI_ROUTES
from ..protocol.tokens import TokenUsage

__all__ = [
    "COMMAND_LINE",
    "EVENT_STREAM",
    "HARMLESS_OPTIONS",
    "LISTENER_KEYS",
    "NO_OP_VALUES",
    "OPENAI_ROUTES",
    "OUTPUTS",
    "UNFINISHED",
    "ModelJson",
    "TokenUsage",
    "as_flag",
]

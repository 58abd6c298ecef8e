"""The output tensors and the files of a language model, which the gateway knows too."""

from ..checks.model_json import ModelJson, as_flag
from ..protocol.llm import OUTPUTS, UNFINISHED
from ..protocol.tokens import TokenUsage

__all__ = ["OUTPUTS", "UNFINISHED", "ModelJson", "TokenUsage", "as_flag"]

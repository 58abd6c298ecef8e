"""Turns vLLM's deltas into the output tensors, which have one element for each choice."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from ..sdk import DTYPES, NamedArray
from ..sdk.llm import OUTPUTS, UNFINISHED

# vLLM's own server gives this for an impossible token, since JSON has no infinity.
_LOWEST_LOGPROB = -9999.0


@dataclass
class _Choice:
    """One choice. Its text, token count and logprobs are those since the last response."""

    text: str
    token_count: int = 0
    logprobs: list[Any] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    finish_reason: str | None = None


class Choices:
    """Gathers vLLM's deltas, each of which may hold several tokens of some of the choices."""

    def __init__(self, count: int, prefix: str, wanted: list[str], has_logprobs: bool) -> None:
        self._choices = [_Choice(prefix) for _ in range(count)]
        self._wanted = wanted
        self._has_logprobs = has_logprobs
        self.input_tokens = self.output_tokens = 0

    def add(self, deltas: Iterable[Any]) -> None:
        for delta in deltas:
            choice = self._choices[delta.index]
            choice.text += delta.text
            choice.token_count += len(delta.token_ids)
            self.output_tokens += len(delta.token_ids)
            choice.finish_reason = delta.finish_reason
            if delta.logprobs:
                choice.logprobs += delta.logprobs
                choice.cumulative_logprob = delta.cumulative_logprob

    def take(self) -> list[NamedArray]:
        """Return the outputs for all that was added since the last response."""
        outputs = [tensor(name, self._values(name)) for name in self._wanted]
        for choice in self._choices:
            choice.text, choice.token_count, choice.logprobs = "", 0, []
        return outputs

    def _values(self, name: str) -> list[Any]:
        choices = self._choices
        match name:
            case "text_output":
                return [choice.text.encode(errors="replace") for choice in choices]
            case "finish_reason":
                return [choice.finish_reason or UNFINISHED for choice in choices]
            case "cumulative_logprob":
                return [choice.cumulative_logprob for choice in choices]
            case "logprobs":
                return [_encode(c.logprobs) if self._has_logprobs else b"null" for c in choices]
            case "num_input_tokens":
                return [self.input_tokens]
            case _:
                return [choice.token_count for choice in choices]


def tensor(name: str, values: list[Any]) -> NamedArray:
    return NamedArray(name, np.array(values, DTYPES[OUTPUTS[name][0]]))


def _encode(positions: list[Any]) -> bytes:
    """Encode logprobs as JSON. At each position the sampled token comes first, as in vLLM."""
    return msgspec.json.encode(
        [
            {
                token_id: {
                    "logprob": max(_LOWEST_LOGPROB, entry.logprob),
                    "rank": entry.rank,
                    "decoded_token": entry.decoded_token,
                }
                for token_id, entry in position.items()
            }
            for position in positions
        ]
    )

"""Derives a language model's times from a call's token counts.

Each function returns None if the call did not get far enough to have that time.
"""

from clearspan_engines.protocol.tokens import TokenUsage

from .records import Step


def time_to_first_token_ns(step: Step) -> int | None:
    """Return the time from a call's arrival to its first token, which includes its queue time."""
    usage = step.tokens
    if usage is None or not (usage.first_token_ns and usage.output_tokens):
        return None
    return max(0, usage.first_token_ns - step.start_ns)


def prefill_ns(usage: TokenUsage) -> int | None:
    """Return how long the engine took to read the prompt, once it had scheduled the call."""
    if not (usage.scheduled_ns and usage.first_token_ns):
        return None
    return max(0, usage.first_token_ns - usage.scheduled_ns)


def decode_ns(usage: TokenUsage) -> int | None:
    """Return the time from the first token to the last."""
    if not (usage.first_token_ns and usage.last_token_ns):
        return None
    return max(0, usage.last_token_ns - usage.first_token_ns)


def uncached_tokens(usage: TokenUsage) -> int:
    """Count the input tokens that the engine had to compute."""
    return max(0, usage.input_tokens - usage.cached_tokens)


def decode_steps(usage: TokenUsage) -> float:
    """Count the tokens after the first in a call's mean sequence. Sequences decode side by side."""
    return max(0, usage.output_tokens / max(1, usage.sequences) - 1)


def time_per_output_token_ns(usage: TokenUsage) -> int | None:
    """Return the mean time between two tokens of one sequence. The first token is prefill's."""
    took_ns, steps = decode_ns(usage), decode_steps(usage)
    return round(took_ns / steps) if took_ns and steps else None

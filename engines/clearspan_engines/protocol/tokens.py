"""What a language model did for one call, in tokens."""

from msgspec import Struct


class TokenUsage(Struct, array_like=True, gc=False):
    """A call's token counts, and the times of its phases. Traces store it.

    The engine runs one *sequence* for each choice of each prompt. A prompt counts once, however
    many choices it has. Times are monotonic nanoseconds, and 0 means "not yet". Prefill lasts from
    `scheduled_ns` to `first_token_ns`, and decode from then to `last_token_ns`. An embedding has no
    output tokens, and its prefill ends with its last result.
    """

    input_tokens: int
    output_tokens: int = 0
    sequences: int = 1
    # The prefix cache supplied this many of the input tokens.
    cached_tokens: int = 0
    # At least this many input tokens repeat the start of an earlier prompt, so a large enough
    # prefix cache would have supplied them.
    repeated_tokens: int = 0
    preemptions: int = 0
    scheduled_ns: int = 0
    first_token_ns: int = 0
    last_token_ns: int = 0
    # The engine runs at most this many sequences at once, which vLLM calls `max_num_seqs`.
    slots: int = 0

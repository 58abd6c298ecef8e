"""Requests that a language model, or the OpenAI API, cannot take."""

from ..finding import Code

PROMPT_REFUSED = Code(
    "prompt_refused",
    "error",
    "INVALID_ARG",
    "A language model cannot take a request's prompt, images or sampling parameters.",
    "The message names the parameter, or gives vLLM's own reason, such as a prompt that is longer "
    "than `max_model_len`. Other requests are not affected.",
)
OPTION_UNSUPPORTED = Code(
    "option_unsupported",
    "error",
    "INVALID_ARG",
    "An OpenAI request has an option that clearspan, or the model, cannot honour.",
    "It is refused by name, because ignoring it would give an answer to a different question. An "
    "option that is null, or has the value that switches it off, is accepted.",
)
OPTION_IGNORED = Code(
    "option_ignored",
    "warning",
    "INVALID_ARG",
    "An OpenAI request has an option that vLLM does not know, so it had no effect.",
    "The request is answered, as `vllm serve` would answer it. The option may belong to another "
    "provider, or to an older vLLM, as `guided_json` does. It is reported at most once a minute.",
)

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

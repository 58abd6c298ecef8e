"""What the gateway and a vLLM model's worker both know of the OpenAI API.

The gateway passes a request to such a model whole, in the inputs `openai_route`, `openai_request`
and, for a form, `openai_content_type`. The reply's body comes back in pieces, in the output
`openai_response`. The first piece has the response parameter `content_type`.
"""

from typing import Any, NamedTuple

EVENT_STREAM = "text/event-stream"


class OpenAiRoute(NamedTuple):
    """A POST route. `operation` is a value of OpenTelemetry's `gen_ai.operation.name`."""

    operation: str
    id_prefix: str  # vLLM begins the reply's `id` with this.
    takes_form: bool = False


# A worker serves no other route, which keeps vLLM's administrative ones out of clients' reach.
OPENAI_ROUTES = {
    "/v1/chat/completions": OpenAiRoute("chat", "chatcmpl-"),
    "/v1/completions": OpenAiRoute("text_completion", "cmpl-"),
    "/v1/responses": OpenAiRoute("chat", "resp_"),
    "/v1/embeddings": OpenAiRoute("embeddings", "embd-"),
    "/v1/audio/transcriptions": OpenAiRoute("transcription", "transcribe-", takes_form=True),
    "/v1/audio/translations": OpenAiRoute("translation", "translate-", takes_form=True),
    "/rerank": OpenAiRoute("rerank", "score-"),
    "/v1/rerank": OpenAiRoute("rerank", "score-"),
    "/v2/rerank": OpenAiRoute("rerank", "score-"),
    "/score": OpenAiRoute("score", "score-"),
    "/v1/score": OpenAiRoute("score", "score-"),
    "/classify": OpenAiRoute("classify", "classify-"),
    "/tokenize": OpenAiRoute("tokenize", "tokenize-"),
    "/detokenize": OpenAiRoute("detokenize", "tokenize-"),
}
# These options label a request for OpenAI's own billing and storage, and change no answer.
HARMLESS_OPTIONS = frozenset(
    (
        "metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
    )
)
# With one of these values an option asks for nothing, so a model that lacks it may still answer.
NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "priority": (0,),
    "suffix": ("",),
    "tools": ([],),
}

"""The OpenAI API, through the official client, on the real vLLM."""

import json

import numpy as np
import openai
import pydantic
import pytest

from .support import about_image, engine_spans, image_url

# The client marks /v1/completions as legacy.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CHAT = {"model": "llm", "messages": QUESTION, "temperature": 0}
COMPLETION = {"model": "llm", "prompt": "The capital of France is", "temperature": 0}


def test_only_language_models_are_listed(openai_client):
    assert [model.id for model in openai_client.models.list()] == [
        "embedder",
        "llm",
        "noise",
        "vision",
    ]
    assert openai_client.models.retrieve("llm").object == "model"


def test_a_chat_is_answered_and_traced_under_its_id(server, openai_client):
    reply = openai_client.chat.completions.create(**CHAT, stop=["."])

    (choice,) = reply.choices
    assert choice.message.role == "assistant"
    assert (choice.message.content, choice.finish_reason) == (
        "The capital of France is Paris",
        "stop",
    )
    usage = reply.usage
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    root = server.trace(reply.id)["spans"][0]
    assert (root["name"], root["span_id"]) == ("POST /v1/chat/completions", reply._request_id)
    facts = engine_spans(server, reply.id)["generate"]["attributes"]
    assert facts["gen_ai.operation.name"] == "chat"
    assert facts["gen_ai.usage.input_tokens"] == usage.prompt_tokens > 20
    assert facts["gen_ai.usage.output_tokens"] == usage.completion_tokens == 7


def test_a_reply_can_be_sent_back_as_it_came(openai_client):
    first = openai_client.chat.completions.create(**CHAT, max_completion_tokens=4)
    messages = [
        *QUESTION,
        first.choices[0].message.model_dump(),
        {"role": "user", "content": "Hm?"},
    ]
    second = openai_client.chat.completions.create(**CHAT | {"messages": messages}, max_tokens=1)

    assert first.choices[0].finish_reason == "length"
    assert second.usage.prompt_tokens > first.usage.total_tokens


def test_a_streamed_chat_equals_the_whole_one(openai_client):
    request = CHAT | {"max_tokens": 10, "n": 2, "temperature": 1.5, "seed": 3, "logprobs": True}
    whole = openai_client.chat.completions.create(**request)
    chunks = list(
        openai_client.chat.completions.create(
            **request, stream=True, stream_options={"include_usage": True}
        )
    )

    last = chunks.pop()
    assert (last.choices, last.usage) == ([], whole.usage)
    for expected in whole.choices:
        own = [c.choices[0] for c in chunks if c.choices[0].index == expected.index]
        assert "".join(choice.delta.content or "" for choice in own) == expected.message.content
        assert [choice.delta.role for choice in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [expected.finish_reason]
        tokens = [entry.token for choice in own for entry in choice.logprobs.content]
        assert tokens == [entry.token for entry in expected.logprobs.content]


def test_chat_logprobs_give_the_sampled_token_and_the_likeliest(openai_client):
    reply = openai_client.chat.completions.create(
        **CHAT, max_tokens=5, logprobs=True, top_logprobs=3
    )

    entries = reply.choices[0].logprobs.content
    assert "".join(entry.token for entry in entries) == reply.choices[0].message.content
    for entry in entries:
        top = [other.logprob for other in entry.top_logprobs]
        assert len(top) == 3 and top == sorted(top, reverse=True)
        assert (entry.logprob, bytes(entry.bytes).decode()) == (top[0], entry.token)


def test_output_follows_a_json_schema(openai_client):
    class Answer(pydantic.BaseModel):
        city: str = pydantic.Field(pattern="^(Paris|Rome)$")
        is_large: bool

    reply = openai_client.chat.completions.parse(**CHAT, response_format=Answer, max_tokens=100)

    assert reply.choices[0].message.parsed.city in ("Paris", "Rome")


def test_completions_whole_and_streamed(openai_client):
    whole = openai_client.completions.create(**COMPLETION, logprobs=2)
    chunks = list(openai_client.completions.create(**COMPLETION, stream=True))

    (choice,) = whole.choices
    assert choice.text.startswith(" Paris")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (5, 16)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    logprobs = choice.logprobs
    for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
        assert choice.text[offset:].startswith(token)
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs


def test_vllms_own_options_go_in_extra_body(openai_client):
    plain = openai_client.completions.create(**COMPLETION, max_tokens=8)
    extra = {"lora_name": "noise"}
    adapted = openai_client.completions.create(**COMPLETION, max_tokens=8, extra_body=extra)
    by_name = openai_client.completions.create(**COMPLETION | {"model": "noise"}, max_tokens=8)

    assert by_name.choices[0].text == adapted.choices[0].text != plain.choices[0].text
    assert (adapted.model, by_name.model) == ("llm", "noise")


def test_closing_a_stream_aborts_the_generation(server, openai_client):
    extra = {"ignore_eos": True}
    with openai_client.chat.completions.create(**CHAT, stream=True, extra_body=extra) as stream:
        id = next(stream).id

    facts = engine_spans(server, id)["generate"]["attributes"]
    assert facts["gen_ai.response.finish_reasons"] == ["abort"]
    assert server.trace(id)["spans"][0]["attributes"]["clearspan.request.outcome"] == "cancelled"


@pytest.mark.parametrize(("color", "stream"), [("red", False), ("blue", True)])
def test_an_image_is_seen_even_after_a_request_with_it_was_refused(openai_client, color, stream):
    """The refusal comes after vLLM's cache has noted the image as sent to the engine."""
    request = about_image(image_url(color))
    with pytest.raises(openai.BadRequestError, match="logprobs"):
        openai_client.chat.completions.create(**request, logprobs=True, top_logprobs=999)
    reply = openai_client.chat.completions.create(**request, max_tokens=8, stream=stream)

    parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    assert color in "".join(part.content for part in parts).lower()


def test_embeddings_as_base64_and_as_numbers(openai_client):
    texts = ["A cat sleeps.", "A kitten naps.", "Rates rose."]
    packed = openai_client.embeddings.create(model="embedder", input=texts)
    plain = openai_client.embeddings.create(
        model="embedder", input=texts[0], encoding_format="float"
    )
    by_ids = openai_client.embeddings.create(model="embedder", input=[[101, 4937, 102], [101, 102]])

    cat, kitten, rates = (np.array(item.embedding) for item in packed.data)
    assert cat @ kitten > cat @ rates + 0.3
    np.testing.assert_allclose(plain.data[0].embedding, cat, atol=1e-5)
    assert ([item.index for item in by_ids.data], by_ids.usage.prompt_tokens) == ([0, 1], 5)


@pytest.mark.parametrize(
    ("path", "body", "parameter"),
    [
        ("embeddings", {"model": "embedder", "input": []}, "input"),
        ("embeddings", {"model": "embedder", "input": "x", "dimensions": 8}, "dimensions"),
        ("embeddings", {"model": "embedder", "input": ["x"] * 2049}, "input"),
        ("embeddings", {"model": "llm", "input": "x"}, "model"),
        ("chat/completions", CHAT | {"temperature": 3}, "temperature"),
        ("chat/completions", CHAT | {"messages": []}, "empty conversation"),
        ("chat/completions", CHAT | {"messages": [{"content": "x"}]}, "messages[0].role"),
        ("chat/completions", CHAT | {"messages": [QUESTION[0] | {"name": {}}]}, "messages[0].name"),
        ("chat/completions", CHAT | {"temprature": 1}, "temprature"),
        ("chat/completions", CHAT | {"best_of": 2}, "best_of"),
        ("chat/completions", CHAT | {"tools": [{"type": "function"}]}, "tools[0].function"),
        ("chat/completions", CHAT | {"lora_name": "nose"}, "lora_name"),
        ("responses", {"model": "llm", "input": "x", "background": True}, "background"),
        ("chat/completions", about_image("cat.png"), "messages[0].content[0].image_url.url"),
    ],
)
@pytest.mark.parametrize("stream", [None, True])
def test_what_the_engine_refuses_is_named(server, path, body, parameter, stream):
    body = body if path == "embeddings" else body | {"stream": stream}
    response = server.http.post(f"/v1/{path}", content=json.dumps(body))

    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error"), error
    assert parameter in error["message"] or parameter == error["param"]

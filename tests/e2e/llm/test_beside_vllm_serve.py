"""Our answers equal those of vLLM's own server, on the same models and arguments."""

import json

import pytest

from harness import strings

from .support import (
    TEXT_MODEL,
    TOOL_CALLING,
    VISION_MODEL,
    WEATHER_QUESTION,
    WEATHER_TOOL,
    about_image,
    downloaded,
    greedy,
    image_url,
    inputs,
    openai_client_for,
    vllm_serve,
    with_bos_token,
)

CHATS = [
    [{"role": "user", "content": "Name a fruit."}],
    [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Übersetze: 你好"}],
]


def reference(directory, name, arguments):
    with vllm_serve(directory, name, arguments) as url, openai_client_for(url) as client:
        yield client


@pytest.fixture(scope="module")
def text_reference(tmp_path_factory):
    yield from reference(
        tmp_path_factory.mktemp("text"), "llm", downloaded(TEXT_MODEL | TOOL_CALLING)
    )


@pytest.fixture(scope="module")
def vision_reference(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vision")
    arguments = with_bos_token(downloaded(VISION_MODEL), directory / "weights")
    yield from reference(directory, "vision", arguments)


def answer(client, request):
    reply = client.chat.completions.create(**request)
    return reply.model_dump(exclude={"id", "created", "system_fingerprint"})


def by_tensors(grpc_client, request):
    """Return the text and the prompt's token count that the same chat gets on the tensor path."""
    messages = strings([json.dumps(request["messages"]).encode()])
    tensors = inputs(
        "", greedy(request["max_tokens"]), "return_num_input_tokens", messages=messages
    )
    result = grpc_client.infer(request["model"], tensors)
    return result["text_output"][0].decode(), result["num_input_tokens"][0]


def assert_all_agree(openai_client, grpc_client, reference_client, request):
    expected = answer(reference_client, request)

    assert answer(openai_client, request) == expected
    text, tokens = expected["choices"][0]["message"]["content"], expected["usage"]["prompt_tokens"]
    assert by_tensors(grpc_client, request) == (text, tokens)


@pytest.mark.parametrize("messages", CHATS)
def test_a_greedy_chat(openai_client, grpc_client, text_reference, messages):
    request = {"model": "llm", "messages": messages, **greedy(16)}

    assert_all_agree(openai_client, grpc_client, text_reference, request)


@pytest.mark.parametrize("choice", ["auto", {"type": "function", "function": {"name": "weather"}}])
def test_a_streamed_tool_call(openai_client, text_reference, choice):
    def streamed_call(client):
        # Chunks may hold different numbers of tokens, so they are compared once put together.
        *chunks, last = client.chat.completions.create(
            model="llm",
            messages=WEATHER_QUESTION,
            tools=[WEATHER_TOOL],
            tool_choice=choice,
            stream=True,
            stream_options={"include_usage": True},
            **greedy(48),
        )
        calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
        return {
            "name": "".join(call.function.name or "" for call in calls),
            "arguments": "".join(call.function.arguments or "" for call in calls),
            "finish_reason": chunks[-1].choices[0].finish_reason,
            "usage": last.usage,
        }

    ours = streamed_call(openai_client)

    assert ours == streamed_call(text_reference)
    assert (ours["name"], json.loads(ours["arguments"])) == ("weather", {"city": "Paris"})


@pytest.mark.parametrize(
    "request_",
    [about_image(image_url("green")), {"model": "vision", "messages": CHATS[0], "temperature": 0}],
    ids=["image", "text"],
)
def test_a_multimodal_chat_has_one_bos_token(
    server, openai_client, grpc_client, vision_reference, request_
):
    assert_all_agree(openai_client, grpc_client, vision_reference, request_ | {"max_tokens": 6})
    # This shows that the model would have got a second one, had the tokenizer been let add its own.
    body = {"model": "vision", "messages": CHATS[0], "add_special_tokens": True}
    assert server.http.post("/tokenize", json=body).json()["tokens"][:2] == [1, 1]

"""What vLLM itself takes and answers agrees with /openapi.json."""

import pytest

from harness.openapi import Contract

MESSAGES = [{"role": "user", "content": "Hi"}]
CHAT = {"model": "llm", "messages": MESSAGES, "max_tokens": 2, "logprobs": True}
COMPLETION = {"model": "llm", "prompt": ["Hi", "Ho"], "max_tokens": 2}
RESPONSE = {"model": "llm", "input": "Hi", "max_output_tokens": 2}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/chat/completions", CHAT, 200),
        ("/v1/chat/completions", CHAT | STREAM, 200),
        ("/v1/chat/completions", CHAT | {"temperature": -1}, 400),
        ("/v1/completions", COMPLETION, 200),
        ("/v1/completions", COMPLETION | STREAM, 200),
        ("/v1/responses", RESPONSE, 200),
        ("/v1/responses", RESPONSE | {"stream": True}, 200),
        ("/v1/embeddings", {"model": "embedder", "input": ["Hi"]}, 200),
        ("/tokenize", {"model": "llm", "messages": MESSAGES}, 200),
        ("/detokenize", {"model": "llm", "tokens": [1, 2]}, 200),
    ],
)
def test_a_request_and_its_reply_are_as_described(server, path, body, status):
    contract = Contract(server.http.get("/openapi.json").json())

    assert contract.check(server.http.post(path, json=body)).status_code == status

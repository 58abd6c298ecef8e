"""What vLLM's serving layer adds to the OpenAI API, and what must stay out of clients' reach."""

import base64
import json
import socket
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from harness import TIMEOUT, Server, rejected, strings, wait_until
from harness.remotes import remote

from .support import (
    WEATHER_QUESTION,
    WEATHER_TOOL,
    about_image,
    engine_spans,
    greedy,
    image_base64,
    inputs,
    openai_client_for,
    vllm_metric,
)

CHAT = {"model": "llm", "messages": [{"role": "user", "content": "Name a fruit."}]}


@pytest.fixture
def image_host():
    """A web server with an image at /red, and a redirect to it under another of its names."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host.fetched.append(self.path)
            self.send_response(200 if self.path == "/red" else 302)
            self.send_header("location", f"http://localhost:{host.server_port}/red")
            self.end_headers()
            self.wfile.write(base64.b64decode(image_base64("red")) if self.path == "/red" else b"")

    with HTTPServer(("127.0.0.1", 0), Handler) as host:
        host.fetched = []
        threading.Thread(target=host.serve_forever).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def gateway(server, tmp_path_factory):
    """A second server, whose model `far` is the first one's `llm`."""
    with Server(
        tmp_path_factory.mktemp("gateway"), [remote("far", [server], remote_model="llm")]
    ) as front:
        yield front


@pytest.mark.parametrize(
    "options",
    [
        {"tools": [], "tool_choice": "none", "functions": [], "best_of": 1, "suffix": ""},
        {"stream": None, "n": None, "audio": None, "modalities": ["text"], "store": True},
        {"tool_choice": "auto", "metadata": {"tenant": "a"}, "service_tier": "default"},
        {"max_tokens": 4096, "stop": [" ", *"12345"]},
        {"messages": [{"role": "assistant", "content": "Hi", "name": None, "refusal": []}]},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}},
    ],
)
def test_what_openai_or_an_earlier_release_accepts_is_answered_quietly(server, options):
    # `curl -d` calls its body a form, and PowerShell writes UTF-16.
    body = json.dumps(CHAT | greedy(2) | options).encode("utf-16")
    headers = {"content-type": "application/x-www-form-urlencoded"}
    reply = server.http.post("/v1/chat/completions", content=body, headers=headers)

    assert reply.status_code == 200, reply.text
    assert server.trace(reply.json()["id"])["findings"] == []


def test_an_image_may_have_null_fields_and_line_breaks(server):
    lines = base64.encodebytes(base64.b64decode(image_base64("red"))).decode()
    body = about_image(f"data:image/png;base64,{lines}", max_tokens=8)
    body["messages"][0]["content"][0]["image_url"]["detail"] = None
    reply = server.http.post("/v1/chat/completions", json=body)

    assert "red" in reply.json()["choices"][0]["message"]["content"].lower()


def test_texts_and_token_ids_are_embedded_together(openai_client):
    reply = openai_client.embeddings.create(model="embedder", input=["cat", [101, 4937, 102]])

    assert reply.data[0].embedding == pytest.approx(reply.data[1].embedding, abs=1e-5)


def test_an_option_that_vllm_ignores_is_answered_with_a_warning(server):
    reply = server.http.post("/v1/chat/completions", json=CHAT | greedy(1, guided_regex="a"))

    (finding,) = server.trace(reply.json()["id"])["findings"]
    assert (finding["code"], finding["context"]["parameter"]) == ("option_ignored", "guided_regex")


@pytest.mark.parametrize("content", [{"secret": "hunter2"}, [{"type": "hunter2"}]])
def test_a_refusal_does_not_quote_the_prompt(server, content):
    body = CHAT | {"messages": [{"role": "user", "content": content}]}
    reply = server.http.post("/v1/chat/completions", json=body)

    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "prompt_refused")
    assert "hunter2" not in reply.text


def test_tools_without_a_parser_are_refused_with_the_setting(server):
    body = {"model": "vision", "messages": WEATHER_QUESTION, "tools": [WEATHER_TOOL]}

    assert (
        "tool_call_parser"
        in server.http.post("/v1/chat/completions", json=body).json()["error"]["hint"]
    )


def test_several_prompts_are_counted_in_one_trace(server):
    body = {"model": "llm", "prompt": ["Hi", "Good day"], "n": 2, "max_tokens": 3, "min_tokens": 3}
    reply = server.http.post("/v1/completions", json=body).json()

    facts = engine_spans(server, reply["id"])["generate"]["attributes"]
    assert facts["gen_ai.usage.input_tokens"] == reply["usage"]["prompt_tokens"]
    assert facts["gen_ai.usage.output_tokens"] == reply["usage"]["completion_tokens"] == 12
    assert facts["gen_ai.response.finish_reasons"] == ["length"] * 4


def test_a_response_is_traced_under_its_id_and_equals_its_stream(server, openai_client):
    request = {"model": "llm", "input": "Name a fruit.", "temperature": 0, "max_output_tokens": 6}
    whole = openai_client.responses.create(**request)
    events = list(openai_client.responses.create(**request, stream=True))

    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == whole.output_text != ""
    for id in (whole.id, events[-1].response.id):
        assert engine_spans(server, id).keys() == {
            "generate",
            "tokenize",
            "queue",
            "prefill",
            "decode",
        }


def test_tokenize_and_detokenize(server):
    tokens = server.http.post("/tokenize", json={"model": "llm", "prompt": "Good day"})
    text = server.http.post("/detokenize", json={"model": "llm", "tokens": tokens.json()["tokens"]})

    assert text.json() == {"prompt": "Good day"}
    assert list(engine_spans(server, tokens.headers["x-span-id"])) == ["tokenize"]


def test_a_client_that_leaves_before_a_whole_reply_aborts_the_generation(server):
    body = CHAT | greedy(450, ignore_eos=True)
    connection = HTTPConnection(server.address["http"])
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"x-request-id": "leaves"})
    wait_until(lambda: vllm_metric(server, "num_requests_running"), "it generates")
    connection.close()

    facts = engine_spans(server, "leaves")["generate"]["attributes"]
    assert facts["gen_ai.response.finish_reasons"] == ["abort"]
    wait_until(lambda: not vllm_metric(server, "num_requests_running"), "the engine is idle")
    assert facts["gen_ai.usage.output_tokens"] < 450


def test_media_are_fetched_only_from_an_allowed_host(server, image_host):
    def ask(host, path):
        body = about_image(f"http://{host}:{image_host.server_port}{path}", max_tokens=8)
        return server.http.post("/v1/chat/completions", json=body)

    refused, redirected = ask("localhost", "/red"), ask("127.0.0.1", "/away")
    assert (refused.status_code, redirected.status_code) == (400, 400)
    assert "--media-host" in refused.json()["error"]["hint"]
    assert image_host.fetched == ["/away"]
    assert "red" in ask("127.0.0.1", "/red").json()["choices"][0]["message"]["content"].lower()


def test_a_client_that_leaves_while_its_image_is_fetched_ends_the_call(server):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(TIMEOUT)
        body = about_image(f"http://127.0.0.1:{silent.getsockname()[1]}/red")
        client = HTTPConnection(server.address["http"])
        client.request("POST", "/v1/chat/completions", json.dumps(body), {"x-request-id": "fetch"})
        with silent.accept()[0]:
            client.close()
            spans = engine_spans(server, "fetch")

    assert spans.keys() == {"generate", "tokenize"}
    assert spans["tokenize"]["attributes"]["error.type"] == "request_cancelled"


def test_no_file_of_the_server_is_read(server, tmp_path):
    (tmp_path / "red.png").write_bytes(base64.b64decode(image_base64("red")))
    reply = server.http.post(
        "/v1/chat/completions", json=about_image((tmp_path / "red.png").as_uri())
    )

    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "prompt_refused")


@pytest.mark.parametrize(
    "path", ["/invocations", "/scale_elastic_ep", "/v1/load_lora_adapter", "/sleep"]
)
def test_vllms_other_routes_are_out_of_reach(server, grpc_client, path):
    tensors = inputs("", openai_route=strings([path.encode()]), openai_request=strings([b"{}"]))

    assert server.http.post(path, json={"model": "llm"}).status_code == 404
    with rejected("INVALID_ARGUMENT", naming="does not support POST"):
        grpc_client.infer("llm", tensors)


def test_a_tool_call_passes_through_a_gateway_under_its_name(server, gateway):
    request = {"model": "far", "messages": WEATHER_QUESTION, "tools": [WEATHER_TOOL], **greedy(48)}
    with openai_client_for(f"http://{gateway.address['http']}") as client:
        whole = client.chat.completions.create(**request)
        chunks = list(client.chat.completions.create(**request, stream=True))

    assert json.loads(whole.choices[0].message.tool_calls[0].function.arguments) == {
        "city": "Paris"
    }
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    assert {each.model for each in (whole, *chunks)} == {"far"}
    for id in (whole.id, chunks[0].id):
        assert gateway.trace(id)["spans"][0]["attributes"]["clearspan.request.outcome"] == "ok"
        assert "decode" in engine_spans(server, id)


def test_a_gateway_passes_refusals_back_and_cancellations_on(server, gateway):
    body = CHAT | {"model": "far", "stream": True}
    refused = gateway.http.post("/v1/chat/completions", json=body | {"temperature": -1})
    with gateway.http.stream(
        "POST", "/v1/chat/completions", json=body | {"ignore_eos": True}
    ) as stream:
        first = json.loads(next(stream.iter_lines()).removeprefix("data:"))

    error = refused.json()["error"]
    assert (refused.status_code, error["code"], error["param"]) == (
        400,
        "prompt_refused",
        "temperature",
    )
    facts = engine_spans(server, first["id"])["generate"]["attributes"]
    assert facts["gen_ai.response.finish_reasons"] == ["abort"]

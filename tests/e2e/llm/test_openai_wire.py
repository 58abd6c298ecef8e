"""The OpenAI API's own checks and framing. A Python model with vLLM's tensors answers here."""

import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clearspan.frontends.openai import requests
from clearspan_engines.findings.finding import Fault
from clearspan_engines.vllm.media import read_messages
from clearspan_engines.vllm.request import Unacceptable
from harness import Server, python_model, scale
from harness.openai_models import llm_config

# It answers with the sampling parameters that it was given, or fails after one response.
MIRROR = """
class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            given = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            fails = given["text_input"][0] == b"fail"
            sender = request.get_response_sender()
            if given["text_input"][0] == b"say nothing":
                nothing = pb_utils.Tensor("text_output", np.array([""], dtype=object))
                return sender.send(pb_utils.InferenceResponse([nothing]), 1)
            reason = np.array(["None" if fails else "stop"], dtype=object)
            sender.send(pb_utils.InferenceResponse([
                pb_utils.Tensor("text_output", given["sampling_parameters"]),
                pb_utils.Tensor("finish_reason", reason),
            ]))
            error = pb_utils.InferenceResponse(error=pb_utils.TritonError("it broke"))
            sender.send(error if fails else None, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
CHAT = {"model": "mirror", "messages": [{"role": "user", "content": "Hi"}]}
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2)
    ),
    max_leaves=4,
)


def mirror(name, without=""):
    config = llm_config(lambda tensor: tensor != without and not tensor.startswith("openai_"))
    return python_model(name, config, MIRROR)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = [mirror("mirror"), mirror("no_chat", without="messages"), scale("scale", 2)]
    with Server(tmp_path_factory.mktemp("openai"), models) as server:
        yield server


def test_an_empty_answer_is_still_a_choice(server):
    reply = server.http.post("/v1/completions", json={"model": "mirror", "prompt": "say nothing"})

    assert [choice["text"] for choice in reply.json()["choices"]] == [""]


def test_options_become_sampling_parameters(openai_client):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
    reply = openai_client.chat.completions.create(
        **CHAT, temperature=0.5, stop="x", response_format=schema, logprobs=True, user="someone"
    )

    assert json.loads(reply.choices[0].message.content) == {
        "n": 1,
        "temperature": 0.5,
        "stop": "x",
        "logprobs": 0,
        "structured_outputs": '{"json":{"type":"integer"}}',
        "max_tokens": None,
    }


def test_options_that_change_no_answer_are_accepted(server):
    harmless = {"metadata": {"tenant": "a"}, "store": True, "safety_identifier": "u1"}
    harmless |= {"prompt_cache_key": "k", "parallel_tool_calls": True, "tool_choice": "auto"}

    assert server.http.post("/v1/chat/completions", json=CHAT | harmless).status_code == 200


@pytest.mark.parametrize(("sent", "is_echoed"), [(b"lb-req-42", True), ("é".encode(), False)])
def test_a_clients_request_id_comes_back_and_finds_the_trace(server, sent, is_echoed):
    reply = server.http.post("/v1/chat/completions", json=CHAT, headers={"x-request-id": sent})

    id, span_id = reply.headers["x-request-id"], reply.headers["x-span-id"]
    assert id == (sent.decode() if is_echoed else span_id)
    assert server.trace(id)["span_id"] == span_id


def test_options_that_ask_for_nothing_are_accepted(server):
    idle = {"tools": [], "tool_choice": "none", "store": False, "audio": None, "stop": None}

    assert server.http.post("/v1/chat/completions", json=CHAT | idle).status_code == 200


@pytest.mark.parametrize(
    ("path", "fields", "status", "code", "parameter"),
    [
        ("chat/completions", {"tools": [{"type": "function"}]}, 400, "option_unsupported", "tools"),
        ("chat/completions", {"tool_choice": "required"}, 400, "option_unsupported", "tool_choice"),
        ("responses", {"input": "x"}, 400, "option_unsupported", "model"),
        ("chat/completions", {"temprature": 1}, 400, "option_unsupported", "temprature"),
        ("chat/completions", {"model": "scale"}, 400, "option_unsupported", "model"),
        ("chat/completions", {"model": "no_chat"}, 400, "option_unsupported", "model"),
        ("chat/completions", {"model": "gpt-4"}, 404, "unknown_model", None),
        ("chat/completions", {"model": None}, 400, "malformed_request", "model"),
        ("chat/completions", {"n": 0}, 400, "malformed_request", "n"),
        ("chat/completions", {"stream": "yes"}, 400, "malformed_request", "stream"),
        ("chat/completions", {"top_logprobs": 2}, 400, "malformed_request", "top_logprobs"),
        ("chat/completions", {"stream_options": {}}, 400, "malformed_request", "stream_options"),
        ("completions", {"prompt": "x", "echo": True}, 400, "option_unsupported", "echo"),
        ("completions", {"prompt": ["x", "y"]}, 400, "option_unsupported", "prompt"),
        ("embeddings", {"input": "x", "stream": True}, 400, "option_unsupported", "stream"),
    ],
)
def test_a_refusal_names_the_option_and_is_traced(server, path, fields, status, code, parameter):
    body = (CHAT if path.startswith("chat") else {"model": "mirror"}) | fields
    response = server.http.post(f"/v1/{path}", json=body)

    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (status, code, parameter)
    assert error["message"].endswith(f"(clearspan why {response.headers['x-span-id']})")
    assert [finding["code"] for finding in server.trace(error["span_id"])["findings"]] == [code]


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b'{"model": "\xff"}'])
def test_a_body_that_is_no_json_object_is_refused_in_openais_form(server, body):
    response = server.http.post("/v1/completions", content=body)

    assert (response.status_code, response.json()["error"]["code"]) == (400, "malformed_request")


def test_a_stream_ends_with_done_under_the_callers_trace(server):
    trace_id = "12" * 16
    headers = {"traceparent": f"00-{trace_id}-{'34' * 8}-01"}
    response = server.http.post(
        "/v1/chat/completions", json=CHAT | {"stream": True}, headers=headers
    )

    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.headers["x-trace-id"] == trace_id
    assert response.text.count("data: ") == 2 and response.text.endswith("\n\ndata: [DONE]\n\n")


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_an_error_in_a_stream_is_raised_by_the_client(openai_client):
    stream = openai_client.completions.create(model="mirror", prompt="fail", stream=True)

    assert next(stream).choices[0].finish_reason is None
    with pytest.raises(openai.APIError, match="it broke"):
        next(stream)


def test_models_without_the_tensors_are_not_offered(openai_client):
    assert [model.id for model in openai_client.models.list()] == ["mirror", "no_chat"]
    with pytest.raises(openai.BadRequestError, match="`scale` cannot serve"):
        openai_client.models.retrieve("scale")
    with pytest.raises(openai.NotFoundError, match="no model `org/name`"):
        openai_client.models.retrieve("org/name")


@given(
    st.dictionaries(st.sampled_from(requests.ChatBody.__struct_fields__), JSON_VALUES, max_size=3)
)
def test_any_options_give_inputs_or_a_refusal(fields):
    try:
        order = requests.read_chat(CHAT | fields)
    except Fault as fault:
        assert fault.finding.status == "INVALID_ARG"
    else:
        assert isinstance(json.loads(order.inputs["sampling_parameters"]), dict)


@given(
    st.fixed_dictionaries(
        {"type": st.sampled_from(["text", "image_url", "audio_url", "image_embeds"]) | JSON_VALUES},
        optional={
            "text": JSON_VALUES,
            "audio_url": JSON_VALUES,
            "image_url": JSON_VALUES | st.fixed_dictionaries({"url": JSON_VALUES}),
        },
    )
)
def test_no_part_but_text_and_decoded_images_reaches_vllm(part):
    try:
        (message,) = read_messages([{"role": "user", "content": [part]}])
    except Unacceptable as refusal:
        assert refusal.parameter.startswith("messages[0].content[0].")
    else:
        assert message["content"] == [{"type": "text", "text": part["text"]}]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/chat/completions", b"{}", "POST /v1/chat/completions"),
        ("/v1/tokenize", b"{}", "POST /tokenize"),
        ("/v1/messages", b"{}", "GET /v1/models"),
        ("/v1/completions", b'{"model": ', "send one JSON object"),
        ("/v1/completions", b'{"model": "scale", "prompt": "x"}', "`return_num_input_tokens`"),
    ],
)
def test_a_mistake_gets_advice_about_the_openai_api(server, path, body, words):
    assert words in server.http.post(path, content=body).text

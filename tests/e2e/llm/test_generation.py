"""The contract of Triton's vLLM backend, on the real vLLM."""

import json
import re

import numpy as np
import pytest

from harness import Stream, rejected, sse_events, strings, wait_until

from .support import (
    EMBEDDING_MODEL,
    PROMPT,
    START_SECS,
    TEXT_MODEL,
    call_directly,
    downloaded,
    engine_spans,
    greedy,
    inputs,
    sampled_ids,
    vllm_metric,
    vllm_python,
)

MESSAGES = [{"role": "user", "content": "Name a fruit."}]
OPTIONAL_OUTPUTS = (
    "finish_reason",
    "cumulative_logprob",
    "logprobs",
    "num_input_tokens",
    "num_output_tokens",
)
ALL_OUTPUTS = [f"return_{name}" for name in OPTIONAL_OUTPUTS]
ENDLESS = greedy(480, ignore_eos=True)


def generate(server, model="llm", **fields):
    return server.http.post(f"/v2/models/{model}/generate", json={"text_input": PROMPT} | fields)


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["text_output"]


def test_greedy_tokens_equal_those_of_vllm_called_directly(server, grpc_client):
    prompts = [PROMPT, "def fibonacci(n):", "Übersetze: 你好 🙂", MESSAGES]
    expected = call_directly(
        vllm_python(), server.env, arguments=downloaded(TEXT_MODEL), prompts=prompts, max_tokens=16
    )

    for prompt, reference in zip(prompts, expected, strict=True):
        chat = (
            {} if isinstance(prompt, str) else {"messages": strings([json.dumps(prompt).encode()])}
        )
        flags = ("exclude_input_in_output", "return_logprobs")
        request = inputs("" if chat else prompt, greedy(16, logprobs=0), *flags, **chat)
        result = grpc_client.infer("llm", request)
        assert sampled_ids(result["logprobs"][0]) == reference["token_ids"]
        assert result["text_output"][0].decode() == reference["text"]


def test_embeddings_equal_those_of_vllm_called_directly(server, grpc_client):
    texts = ["A cat sits on a mat.", "Interest rates rose again."]
    expected = call_directly(
        vllm_python(), server.env, arguments=downloaded(EMBEDDING_MODEL), prompts=texts
    )

    for given, reference in ((texts, expected), (texts[0], expected[:1])):
        document = strings([json.dumps({"input": given}).encode()])
        result = grpc_client.infer("embedder", inputs("", embedding_request=document))
        vectors = [json.loads(text) for text in result["text_output"]]
        np.testing.assert_allclose(vectors, reference, atol=1e-5)


def test_the_config_is_completed(server):
    config = server.http.get("/v2/models/llm/config").json()

    assert config["model_transaction_policy"]["decoupled"]
    assert [tensor["name"] for tensor in config["input"] if not tensor["optional"]] == [
        "text_input"
    ]
    outputs = [tensor["name"] for tensor in config["output"]]
    assert outputs == ["text_output", *OPTIONAL_OUTPUTS, "openai_response"]


def test_a_retired_key_warns_with_its_line_and_nothing_else_does(server):
    (finding,) = server.findings("setting_ignored")

    assert (finding["severity"], finding["context"]["setting"]) == (
        "warning",
        "disable_log_requests",
    )
    assert re.search(r"llm/1/model\.json:\d+$", finding["context"]["where"])
    assert server.findings("stall") == []


def test_one_response_repeats_the_prompt_unless_it_is_excluded(server):
    sampling = {"parameters": greedy(3)}
    alone = text_of(generate(server, exclude_input_in_output=True, **sampling))

    assert alone.startswith(" Paris")
    assert text_of(generate(server, **sampling)) == PROMPT + alone
    assert set(generate(server, **sampling).json()) == {
        "model_name",
        "model_version",
        "text_output",
    }


def test_a_stream_adds_up_to_the_single_response(server, stream, grpc_client):
    sampling = greedy(12, logprobs=2)
    whole = grpc_client.infer(
        "llm", inputs(PROMPT, sampling, "exclude_input_in_output", *ALL_OUTPUTS)
    )
    stream.send("llm", inputs(PROMPT, sampling, "stream", *ALL_OUTPUTS))
    parts = [message.outputs for message in stream.read_to_final()]

    assert b"".join(part["text_output"][0] for part in parts) == whole["text_output"][0]
    assert [part["finish_reason"] for part in parts] == [[b"None"]] * (len(parts) - 1) + [
        [b"length"]
    ]
    assert (
        sum(part["num_output_tokens"][0] for part in parts) == whole["num_output_tokens"][0] == 12
    )
    assert {part["num_input_tokens"][0] for part in parts} == {whole["num_input_tokens"][0]} == {5}
    positions = [position for part in parts for position in json.loads(part["logprobs"][0])]
    sampled = [next(iter(position.values())) for position in positions]
    assert [entry["rank"] for entry in sampled] == [1] * 12
    assert {len(position) for position in positions} == {2}
    total = pytest.approx(sum(entry["logprob"] for entry in sampled), abs=1e-3)
    assert parts[-1]["cumulative_logprob"][0] == total
    assert whole["cumulative_logprob"][0] == total


def test_each_choice_keeps_its_place_in_a_stream(stream, grpc_client):
    sampling = {"n": 3, "seed": 7, "temperature": 1.2, "max_tokens": 12, "stop": ["."]}
    flags = ("exclude_input_in_output", "return_finish_reason")
    whole = grpc_client.infer("llm", inputs(PROMPT, sampling, *flags))
    stream.send("llm", inputs(PROMPT, sampling, "stream", *flags))
    parts = [message.outputs for message in stream.read_to_final()]

    texts = [b"".join(part["text_output"][index] for part in parts) for index in range(3)]
    assert texts == whole["text_output"].tolist()
    assert len(set(texts)) > 1
    assert parts[-1]["finish_reason"] == whole["finish_reason"].tolist()


def test_the_cumulative_logprob_needs_no_logprobs(grpc_client):
    result = grpc_client.infer("llm", inputs(PROMPT, greedy(3), *ALL_OUTPUTS))

    assert result["cumulative_logprob"][0] < 0
    assert result["logprobs"].tolist() == [b"null"]


def test_parameters_may_be_text_and_the_tensor_replaces_them(server):
    as_text = {"temperature": "0", "max_tokens": "2", "ignore_eos": "false"}
    counted = {"return_num_output_tokens": True}

    assert generate(server, parameters=as_text, **counted).json()["num_output_tokens"] == 2
    both = generate(server, parameters={"nonsense": 1}, sampling_parameters=greedy(4), **counted)
    assert both.json()["num_output_tokens"] == 4


def test_structured_output_is_json_inside_the_json(server):
    sampling = greedy(8, structured_outputs=json.dumps({"choice": [" Lyon", " Nice"]}))
    response = generate(server, sampling_parameters=sampling, exclude_input_in_output=True)

    assert text_of(response) in (" Lyon", " Nice")


def test_a_lora_adapter_changes_the_output(server):
    adapted = generate(server, sampling_parameters=greedy(8, lora_name="noise"))

    assert text_of(adapted) != text_of(generate(server, sampling_parameters=greedy(8)))
    spans = engine_spans(server, adapted.headers["x-span-id"])
    assert spans["generate"]["attributes"]["clearspan.llm.lora"] == "noise"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"parameters": {"temperatur": 0}}, "did you mean `temperature`"),
        ({"parameters": {"temperature": "warm"}}, "`temperature` has the wrong type"),
        ({"parameters": {"temperature": -1}}, "temperature must be non-negative"),
        ({"parameters": {"output_kind": 0}}, "`output_kind` is not a sampling parameter"),
        ({"parameters": {"lora_name": "nois"}}, "did you mean `noise`"),
        ({"model": "vision", "parameters": {"lora_name": "x"}}, "LoRA feature is not enabled"),
        ({"sampling_parameters": "{"}, "`sampling_parameters` is not JSON"),
        ({"sampling_parameters": {"seed": 2**70}}, "`seed` does not fit"),
        ({"sampling_parameters": {"logit_bias": {"999999": 1}}}, "999999"),
        ({"sampling_parameters": {"structured_outputs": {"regex": "("}}}, "regex"),
        ({"stream": True, "exclude_input_in_output": False}, "exclude_input_in_output"),
        ({"text_input": "word " * 600}, "512"),
        ({"text_input": ""}, "empty"),
        ({"image": "bm90IGFuIGltYWdl"}, "`image[0]` is not an image"),
        ({"messages": json.dumps(MESSAGES)}, "send an empty `text_input`"),
        ({"embedding_request": {"input": "x"}}, "does not support 'embed'"),
        ({"model": "embedder"}, "does not support 'generate'"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(server, fields, named):
    response = generate(server, **fields)

    error = response.json()
    assert (response.status_code, error["code"]) == (400, "prompt_refused"), error
    assert named in f"{error['error']} {error['hint']}"


def test_a_prompt_that_is_not_utf8_is_refused(grpc_client):
    with rejected("INVALID_ARGUMENT", naming="not UTF-8"):
        grpc_client.infer("llm", {"text_input": strings([b"\xff\xfe"])})


def test_a_request_has_spans_with_token_counts(server):
    response = generate(server, parameters=greedy(6))
    spans = engine_spans(server, response.headers["x-span-id"])

    whole = spans.pop("generate")
    assert list(spans) == ["tokenize", "queue", "prefill", "decode"]
    assert {span["parent_id"] for span in spans.values()} == {whole["span_id"]}
    assert all(span["start_ns"] < span["end_ns"] for span in spans.values())
    edges = [whole["start_ns"], *(span["end_ns"] for span in spans.values())]
    assert edges[:-1] == [span["start_ns"] for span in spans.values()]
    assert edges[-1] <= whole["end_ns"]
    assert (
        whole["attributes"].items()
        >= {
            "gen_ai.operation.name": "text_completion",
            "gen_ai.request.max_tokens": 6,
            "gen_ai.usage.input_tokens": 5,
            "gen_ai.usage.output_tokens": 6,
            "gen_ai.response.finish_reasons": ["length"],
        }.items()
    )
    assert "France" not in json.dumps(server.trace(response.headers["x-span-id"]))


def test_metrics_count_tokens_and_requests(server):
    names = {
        "prompt_tokens_total": 5,
        "generation_tokens_total": 7,
        "time_to_first_token_seconds_count": 1,
        "time_per_output_token_seconds_count": 6,
        "e2e_request_latency_seconds_count": 1,
        "request_prompt_tokens_sum": 5,
        "request_generation_tokens_sum": 7,
        "request_params_n_sum": 1,
        "num_preemptions_total": 0,
    }
    before = {name: vllm_metric(server, name) for name in names}
    text_of(generate(server, parameters=greedy(7)))

    assert {name: vllm_metric(server, name) - before[name] for name in names} == names
    assert "vllm:num_preemptions_total{" in server.scrape().text


def test_cancelling_aborts_requests_that_run_and_those_that_wait(server):
    def load():
        return [vllm_metric(server, f"num_requests_{state}") for state in ("running", "waiting")]

    with Stream(server) as running:
        for index in range(8):  # all that `max_num_seqs` lets run
            running.send("llm", inputs(PROMPT, ENDLESS, "stream"), id=f"runs-{index}")
        while running.read().id != "runs-7":
            pass
        with Stream(server) as waiting:
            waiting.send("llm", inputs(PROMPT, ENDLESS), id="waits")
            wait_until(lambda: load() == [8, 1], "the ninth request waits")
            assert vllm_metric(server, "kv_cache_usage_perc") > 0
        wait_until(lambda: load() == [8, 0], "it has left vLLM's queue")
    wait_until(lambda: load() == [0, 0], "vLLM is idle")

    waited, ran = engine_spans(server, "waits"), engine_spans(server, "runs-7")
    assert list(waited) == ["generate", "tokenize", "queue"]
    assert waited["queue"]["attributes"]["error.type"] == "request_cancelled"
    assert waited["generate"]["attributes"]["gen_ai.usage.output_tokens"] == 0
    assert list(ran) == ["generate", "tokenize", "queue", "prefill", "decode"]
    assert ran["generate"]["attributes"]["gen_ai.response.finish_reasons"] == ["abort"]
    assert 0 < ran["generate"]["attributes"]["gen_ai.usage.output_tokens"] < 480


@pytest.mark.slow
def test_a_reader_that_falls_behind_is_waited_for_and_loses_nothing(server):
    sampling = ENDLESS | {"n": 8, "temperature": 1, "logprobs": 20}  # enough to fill the buffers
    body = {"text_input": PROMPT, "stream": True, "sampling_parameters": sampling}
    body |= {"return_logprobs": True, "return_num_output_tokens": True}
    before = vllm_metric(server, "generation_tokens_total")

    def generated():
        return vllm_metric(server, "generation_tokens_total") - before

    with server.http.stream("POST", "/v2/models/llm/generate_stream", json=body) as response:
        wait_until(lambda: generated() == 8 * 480, "vLLM has finished", START_SECS)
        events = list(sse_events(response.iter_lines()))

    assert np.sum([event["num_output_tokens"] for event in events], axis=0).tolist() == [480] * 8
    trace = server.trace(response.headers["x-span-id"])
    assert trace["spans"][1]["attributes"]["clearspan.responses.paused_ns"] > 0
    assert trace["findings"] == []


def test_generate_stream_sends_events(server):
    body = {"text_input": PROMPT, "stream": True, "parameters": greedy(6)}
    with server.http.stream("POST", "/v2/models/llm/generate_stream", json=body) as response:
        events = list(sse_events(response.iter_lines()))

    whole = text_of(generate(server, parameters=greedy(6)))
    assert PROMPT + "".join(event["text_output"] for event in events) == whole

"""The official vLLM, from the `vllm` extra, on a GPU."""

import sys
from contextlib import ExitStack

import pytest

from harness import Client
from harness.gpus import ON_GPU, need_gpu
from harness.launch import isolated_environment

from .support import (
    NO_TELEMETRY,
    PROMPT,
    call_directly,
    downloaded,
    engine_spans,
    greedy,
    inputs,
    sampled_ids,
    serving,
    vllm_model,
)

pytestmark = pytest.mark.gpu

MODEL = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "dtype": "float16",
    "max_model_len": 512,
    "gpu_memory_utilization": 0.3,
    "enforce_eager": True,
}


@pytest.fixture
def start(tmp_path):
    need_gpu()
    pytest.importorskip("vllm", reason="needs the `vllm` extra")
    with ExitStack() as stack:

        def start(arguments):
            model = vllm_model("llm", downloaded(arguments), environment=None)
            model.config = f'backend: "vllm"\n{ON_GPU}'
            flags = ["--exit-on-error=false"]
            server, failed = stack.enter_context(serving(tmp_path, [model], flags, NO_TELEMETRY))
            return server, failed.get("llm")

        yield start


def test_greedy_tokens_equal_those_of_vllm_called_directly(start, tmp_path):
    environment = isolated_environment(tmp_path) | NO_TELEMETRY
    job = {"arguments": MODEL, "prompts": [PROMPT], "max_tokens": 16}
    (expected,) = call_directly(sys.executable, environment, **job)
    server, failure = start(MODEL)
    assert failure is None

    with Client(server, "grpc") as client:
        request = inputs(PROMPT, greedy(16, logprobs=0), "return_logprobs")
        result = client.infer("llm", request, request_id="greedy")

    assert sampled_ids(result["logprobs"][0]) == expected["token_ids"]
    assert {"queue", "prefill", "decode"} <= engine_spans(server, "greedy").keys()


def test_a_model_that_does_not_fit_says_so(start):
    _, failure = start(MODEL | {"kv_cache_memory_bytes": 1 << 40})

    assert "memory" in failure.partition("vLLM raised")[2].lower()


def test_one_gpu_cannot_hold_a_parallel_model(start):
    _, failure = start(MODEL | {"tensor_parallel_size": 2})

    assert "KIND_GPU has only one GPU" in failure

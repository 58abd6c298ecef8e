"""The official vLLM, from the `vllm` extra, on a GPU."""

import sys
from contextlib import ExitStack
from importlib import import_module

import pytest

from harness import Client
from harness.gpus import ON_GPU, need_gpu
from harness.launch import isolated_environment

pytestmark = [pytest.mark.gpu, pytest.mark.serial]

MODEL = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "dtype": "float16",
    "max_model_len": 512,
    "gpu_memory_utilization": 0.3,
    "enforce_eager": True,
}


@pytest.fixture
def llm():
    """The helpers of the vLLM tests, which import tools that a host with no network lacks."""
    need_gpu()
    pytest.importorskip("vllm", reason="needs the `vllm` extra")
    return import_module("e2e.llm.support")


@pytest.fixture
def start(llm, tmp_path):
    with ExitStack() as stack:

        def start(arguments):
            model = llm.vllm_model("llm", llm.downloaded(arguments), environment=None)
            model.config = f'backend: "vllm"\n{ON_GPU}'
            flags = ["--exit-on-error=false"]
            server, failed = stack.enter_context(
                llm.serving(tmp_path, [model], flags, llm.NO_TELEMETRY)
            )
            return server, failed.get("llm")

        yield start


def test_greedy_tokens_equal_those_of_vllm_called_directly(llm, start, tmp_path):
    environment = isolated_environment(tmp_path) | llm.NO_TELEMETRY
    job = {"arguments": MODEL, "prompts": [llm.PROMPT], "max_tokens": 16}
    (expected,) = llm.call_directly(sys.executable, environment, **job)
    server, failure = start(MODEL)
    assert failure is None

    with Client(server, "grpc") as client:
        request = llm.inputs(llm.PROMPT, llm.greedy(16, logprobs=0), "return_logprobs")
        result = client.infer("llm", request, request_id="greedy")

    assert llm.sampled_ids(result["logprobs"][0]) == expected["token_ids"]
    assert {"queue", "prefill", "decode"} <= llm.engine_spans(server, "greedy").keys()


def test_a_model_that_does_not_fit_says_so(start):
    _, failure = start(MODEL | {"kv_cache_memory_bytes": 1 << 40})

    assert "memory" in failure.partition("vLLM raised")[2].lower()


def test_one_gpu_cannot_hold_a_parallel_model(start):
    _, failure = start(MODEL | {"tensor_parallel_size": 2})

    assert "KIND_GPU has only one GPU" in failure

"""One server for the package, since each start of vLLM takes half a minute."""

import json
import shutil

import numpy as np
import openai
import pytest
from safetensors.numpy import save_file

from harness import TIMEOUT, Server

from .support import (
    CHAT_EXAMPLE,
    CPU_VARIABLES,
    EMBEDDING_MODEL,
    TEXT_MODEL,
    VISION_MODEL,
    vllm_model,
    vllm_python,
    wait_loaded,
)

# As an older Triton repository has it: with a retired key, and booleans in quotes.
LLM = TEXT_MODEL | {"disable_log_requests": "true", "enable_lora": "true", "max_lora_rank": 8}


def write_adapter(folder):
    """A LoRA adapter of random weights, large enough to change what SmolLM2 says."""
    folder.mkdir(parents=True)
    random, hidden, rank = np.random.default_rng(0), 576, 8
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{half}.weight": random.normal(
            0, 0.3, shape
        ).astype(np.float32)
        for layer in range(30)
        for half, shape in (("A", (rank, hidden)), ("B", (hidden, rank)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 16, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """The chat example, with its `llm` set up for the CPU, beside two more kinds of model."""
    vllm_python()
    directory = tmp_path_factory.mktemp("llm")
    shutil.copytree(CHAT_EXAMPLE / "models", directory / "repository")
    write_adapter(directory / "repository/llm/1/noise")
    models = [
        vllm_model("llm", LLM, files={"1/multi_lora.json": '{"noise": "noise"}'}),
        vllm_model("embedder", EMBEDDING_MODEL),
        vllm_model("vision", VISION_MODEL),
    ]
    server = Server(directory, models, env=CPU_VARIABLES)
    try:
        assert wait_loaded(server) == {}, server.log()[-4000:]
        yield server
    finally:
        server.__exit__()


@pytest.fixture
def openai_client(server):
    with openai.OpenAI(
        base_url=f"http://{server.address['http']}/v1",
        api_key="unused",
        max_retries=0,
        timeout=5 * TIMEOUT,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    ) as client:
        yield client

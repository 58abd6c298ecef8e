"""One server for the package, since each start of vLLM takes half a minute."""

import shutil

import openai
import pytest

from harness import TIMEOUT

from .support import (
    CHAT_EXAMPLE,
    EMBEDDING_MODEL,
    TEXT_MODEL,
    VISION_MODEL,
    downloaded,
    serving,
    vllm_model,
    vllm_python,
    write_adapter,
)

# As an older Triton repository has it: with a retired key, and booleans in quotes.
LLM = TEXT_MODEL | {"disable_log_requests": "true", "enable_lora": "true", "max_lora_rank": 8}


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """The chat example, with its `llm` set up for the CPU, beside two more kinds of model."""
    vllm_python()
    directory = tmp_path_factory.mktemp("llm")
    shutil.copytree(CHAT_EXAMPLE / "models", directory / "repository")
    write_adapter(directory / "repository/llm/1/noise")
    models = [
        vllm_model("llm", downloaded(LLM), files={"1/multi_lora.json": '{"noise": "noise"}'}),
        vllm_model("embedder", downloaded(EMBEDDING_MODEL)),
        vllm_model("vision", downloaded(VISION_MODEL)),
    ]
    with serving(directory, models) as (server, failed):
        assert failed == {}, server.log()[-4000:]
        yield server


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

"""One server for the package, since each start of vLLM takes half a minute."""

import shutil

import pytest

from .support import (
    CHAT_EXAMPLE,
    EMBEDDING_MODEL,
    TEXT_MODEL,
    TOOL_CALLING,
    VISION_MODEL,
    downloaded,
    openai_client_for,
    serving,
    vllm_model,
    vllm_python,
    with_bos_token,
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
        vllm_model(
            "llm", downloaded(LLM | TOOL_CALLING), files={"1/multi_lora.json": '{"noise": "noise"}'}
        ),
        vllm_model("embedder", downloaded(EMBEDDING_MODEL)),
        vllm_model("vision", with_bos_token(downloaded(VISION_MODEL), directory / "weights")),
    ]
    with serving(directory, models, ["--media-host=127.0.0.1"]) as (server, failed):
        assert failed == {}, server.log()[-4000:]
        yield server


@pytest.fixture
def openai_client(server):
    with openai_client_for(f"http://{server.address['http']}") as client:
        yield client

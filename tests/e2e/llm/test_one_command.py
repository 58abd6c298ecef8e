"""`clearspan serve --llm`, with the flags that a user of `vllm serve` has."""

import pytest

from harness import Server

from .support import (
    CPU_VARIABLES,
    TEXT_MODEL,
    downloaded,
    vllm_python,
    wait_loaded,
    write_adapter,
)

MODEL = "SmolLM2-135M-Instruct"
HELLO = [{"role": "user", "content": "Name a fruit."}]
VLLM_FLAGS = """--max-model-len 0.3k -tp 1 --kv_cache_memory_bytes=256M --no-enable-prefix-caching
--override-generation-config.max_new_tokens 5 --enable-auto-tool-choice --tool-call-parser hermes
--enable-lora --lora-modules noise=adapter --config more.yaml"""


@pytest.fixture(scope="module")
def folder():
    vllm_python()
    return downloaded(TEXT_MODEL)["model"]


@pytest.fixture(scope="module")
def server(tmp_path_factory, folder):
    directory = tmp_path_factory.mktemp("one_command")
    write_adapter(directory / "adapter")
    (directory / "more.yaml").write_text("model: ignored/name\nmax-lora-rank: 8\n")
    flags = ["--llm", folder, "--llm-env", vllm_python(), "--", *VLLM_FLAGS.split()]
    variables = CPU_VARIABLES | {"CLEARSPAN_LLM_ARG": "dtype=float32,enforce_eager=true"}
    server = Server(directory, None, flags, env=variables)
    try:
        assert wait_loaded(server) == {}
        yield server
    finally:
        server.__exit__()


def test_clients_use_the_name_as_typed_and_the_adapters_name(openai_client, folder):
    assert [model.id for model in openai_client.models.list()] == [folder, "noise"]

    base, adapted = (
        openai_client.chat.completions.create(model=name, messages=HELLO, temperature=0)
        for name in (folder, "noise")
    )

    assert (base.model, adapted.model) == (folder, "noise")
    assert base.choices[0].message.content != adapted.choices[0].message.content


def test_vllms_flags_take_effect(server, folder):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    request = {"model": folder, "messages": HELLO, "tools": [tool], "ignore_eos": True}

    reply = server.http.post("/v1/chat/completions", json=request)

    assert reply.json()["usage"]["completion_tokens"] == 5


def test_a_refusal_names_no_generated_file_and_why_explains_it(server, folder):
    reply = server.http.post("/v1/completions", json={"model": folder, "prompt": "word " * 400})
    explained = server.cli("why", reply.headers["x-span-id"]).stdout

    assert reply.status_code == 400 and "300 tokens" in reply.text
    assert MODEL in explained and "model.json" not in explained + reply.text

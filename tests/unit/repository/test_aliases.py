"""Which model an OpenAI request's `model` means, and how GET /v1/models lists the names."""

import json

import pytest

from clearspan.frontends.openai.models import listed_names
from clearspan.repository.aliases import Aliases, aliases_in
from clearspan.repository.registry import ModelEntry
from harness import param

LLM_TENSORS = (["text_input", "return_num_input_tokens"], ["text_output"])


def serve(gateway, name, *names, adapters=()):
    gateway.script(name, *LLM_TENSORS)
    entry = gateway.registry.entries[name]
    entry.aliases = Aliases(names, adapters)
    return entry


def read_vllm(repository, **values):
    files = {
        "1/model.json": json.dumps({"model": "org/m"} | values),
        "1/multi_lora.json": '{"french": "folder"}',
    }
    return repository.read('backend: "vllm"', files)


@pytest.mark.parametrize(
    ("values", "aliases"),
    [
        ({}, Aliases()),
        ({"served_model_name": "a/b"}, Aliases(("a/b",))),
        ({"served_model_name": ["a", "", 3, "\ud800", "b", "a"]}, Aliases(("a", "b"))),
        ({"enable_lora": True, "lora_modules": ["x=y"]}, Aliases((), ("x", "french"))),
    ],
)
def test_a_vllm_model_has_the_names_in_its_files(repository, values, aliases):
    assert aliases_in(read_vllm(repository, **values).config) == aliases


def test_any_model_may_declare_one_name_or_a_list(model_source):
    config = param("CLEARSPAN_OPENAI_NAMES", "a/b, c")
    config += param("CLEARSPAN_OPENAI_ADAPTERS", r"[\"x\", \"y\"]")

    assert aliases_in(model_source(config).config) == Aliases(("a/b, c",), ("x", "y"))


def test_an_alias_leads_to_its_model_unless_a_model_has_that_name(gateway):
    entry = serve(gateway, "llm", "org/m", "taken", adapters=("french",))
    gateway.script("taken")
    asked = ["org/m", "french", "llm", "taken", "unknown"]

    assert list(map(gateway.core.resolve_openai_name, asked)) == [*["llm"] * 3, "taken", "unknown"]
    assert list(listed_names(entry, gateway.registry)) == ["org/m", "llm", "french"]


def test_a_shared_alias_goes_to_a_model_that_serves_and_is_listed_once(gateway):
    serve(gateway, "a", "org/m")
    second = serve(gateway, "b", "org/m")
    assert gateway.core.resolve_openai_name("org/m") == "a"
    assert list(listed_names(second, gateway.registry)) == ["b"]

    gateway.unload("a")

    assert gateway.core.resolve_openai_name("org/m") == "b"


def test_the_made_up_name_of_the_llm_flags_model_is_not_listed(gateway):
    gateway.registry.llm_name = "m"

    assert list(listed_names(serve(gateway, "m", "org/m"), gateway.registry)) == ["org/m"]


def test_no_name_means_the_only_language_model_even_while_it_loads(gateway, repository):
    gateway.script("other")
    assert gateway.core.resolve_openai_name("") == ""

    gateway.registry.entries["m"] = ModelEntry("m", source=read_vllm(repository), loading=1)
    assert gateway.core.resolve_openai_name("") == "m"

    serve(gateway, "second")
    assert gateway.core.resolve_openai_name("") == ""

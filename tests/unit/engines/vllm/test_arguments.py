"""model.json, as the arguments of `vllm serve`."""

import json

import pytest

from clearspan_engines.checks.model_json import ModelJson
from clearspan_engines.findings.finding import Fault
from clearspan_engines.vllm.arguments import check_tool_parser, engine_arguments, with_defaults

TYPES = dict.fromkeys(
    ("model", "chat_template", "served_model_name", "lora_modules", "allowed_media_domains", "port")
)


@pytest.fixture
def model_json(tmp_path):
    def write(**values):
        (file := tmp_path / "model.json").write_text(json.dumps({"model": "org/name"} | values))
        return ModelJson(file, "m/1/model.json", "m", "1")

    return write


def test_a_chat_template_is_a_file_beside_model_json_or_its_own_text(model_json, tmp_path):
    (tmp_path / "chat.jinja").touch()
    text = "{{ messages }}" * 100

    for given, meant in (("chat.jinja", str(tmp_path / "chat.jinja")), (text, text)):
        arguments = engine_arguments(model_json(chat_template=given), TYPES, print)
        assert arguments["chat_template"] == meant


def test_an_argument_of_vllms_listener_is_refused_or_dropped_aloud(model_json):
    warnings = []
    with pytest.raises(Fault) as refusal:
        engine_arguments(model_json(port=80), TYPES, warnings.append)
    arguments = engine_arguments(model_json(allowed_origins=["*"]), TYPES, warnings.append)

    assert "--http-port" in refusal.value.finding.hint
    assert (list(arguments), [each.code for each in warnings]) == (["model"], ["setting_ignored"])


def test_no_allowed_host_does_not_become_every_host():
    given = {"allowed_media_domains": ["B.test"]}

    assert with_defaults({}, "m", ())["allowed_media_domains"] == ["(none)"]
    assert with_defaults(given, "m", ["a.test"])["allowed_media_domains"] == ["a.test", "b.test"]


def test_adapters_may_be_listed_as_for_vllm_serve(model_json):
    modules = ["a=org/a", {"name": "b", "path": "org/b"}]

    assert model_json(enable_lora=True, lora_modules=modules).adapters == {
        "a": "org/a",
        "b": "org/b",
    }
    with pytest.raises(Fault, match="lora_modules"):
        model_json(enable_lora=True, lora_modules=["org/a"])


@pytest.mark.parametrize(
    ("values", "hint"),
    [
        ({"tool_call_parser": "hermse"}, "did you mean `hermes`?"),
        ({"enable_auto_tool_choice": "true"}, "choose one of `hermes`, `mistral`"),
    ],
)
def test_a_wrong_or_missing_tool_parser_is_found_before_the_load(model_json, values, hint):
    with pytest.raises(Fault) as refusal:
        check_tool_parser(model_json(**values), ["hermes", "mistral"])

    assert refusal.value.finding.hint == hint

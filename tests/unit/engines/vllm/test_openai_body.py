"""An OpenAI request, before vLLM's serving layer sees it."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clearspan_engines.vllm.openai_body import find_ignored, limit_to_context, read_body
from clearspan_engines.vllm.request import Unacceptable, UnsupportedOption

KNOWN = ("temperature", "max_tokens", "user", "reasoning_effort", "stop", "top_k")
OPTIONS = ("tools", "tool_choice", "response_format", "json_schema", "max_tokens", "messages")
KEYS = st.sampled_from([*OPTIONS, "content", "type", "image_url", "url"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["auto", "none"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


def test_a_tool_choice_is_dropped_only_if_there_are_no_tools():
    body = {"tools": [{}], "tool_choice": "none"}

    assert read_body(json.dumps(body).encode()) == body
    assert read_body(json.dumps(body | {"tools": []}).encode()) == {}
    assert read_body(b'{"tool_choice": "required"}') == {"tool_choice": "required"}


def test_a_message_loses_its_empty_fields_but_not_those_of_a_calls_arguments():
    call = {"function": {"arguments": {"city": None}}}
    kept = {"role": "assistant", "content": None, "tool_calls": [call]}
    body = {"messages": [kept | {"name": None, "annotations": []}, {"name": 7}]}

    assert read_body(json.dumps(body).encode()) == {"messages": [kept, {"name": "7"}]}


def test_options_that_clients_send_on_every_route_give_no_warning():
    assert find_ignored({"parallel_tool_calls": False, "stream_options": {}}, KNOWN) == []


def test_a_routers_list_of_models_is_no_misspelling():
    assert find_ignored({"model": "a", "models": ["b"]}, ["model"]) == ["models"]


@pytest.mark.parametrize("option", ["usage", "reasoning", "thinking", "top_a", "max_new_tokens"])
def test_another_providers_option_is_not_taken_for_a_misspelling(option):
    assert find_ignored({option: 1, "metadata": {}, "stop": "x"}, KNOWN) == [option]


@pytest.mark.parametrize("option", ["temprature", "max_token", "functions"])
def test_a_misspelt_or_unsupported_option_is_refused(option):
    with pytest.raises(UnsupportedOption, match=option):
        find_ignored({option: 1}, KNOWN)


@given(VALUES)
def test_any_json_is_prepared_or_refused(document):
    with suppress(Unacceptable):
        fields = read_body(json.dumps(document).encode())
        limit_to_context(fields, 8)

        assert fields.keys() <= document.keys() and None not in fields.values()
        assert type(fields.get("max_tokens")) is not int or fields["max_tokens"] <= 8


def test_choices_may_be_given_as_json_text():
    body = json.dumps({"structured_outputs": {"choice": '["a", "b"]'}}).encode()

    assert read_body(body) == {"structured_outputs": {"choice": ["a", "b"]}}

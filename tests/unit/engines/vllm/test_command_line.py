"""The flags of --llm, as the worker reads them. A plain parser stands in for vLLM's."""

from argparse import ArgumentParser, BooleanOptionalAction

import pytest

from clearspan_engines.findings.catalogue.configs import CONFIG_INVALID
from clearspan_engines.findings.finding import Fault
from clearspan_engines.vllm.children import next_stage
from clearspan_engines.vllm.command_line import in_terms_of_flags, parse_command_line
from harness.fake_worker import FakeWorker

KEYS = {"model", "port", "max_model_len", "trust_remote_code", "max_lora_rank", "seed"}


def parse(*words):
    parser = ArgumentParser(add_help=False)
    parser.add_argument("model_tag", nargs="?")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--revision")
    parser.add_argument("--hf-token")
    parser.add_argument("--eager", action=BooleanOptionalAction)
    parser.add_argument("--quiet", action="store_true")
    parser.add_argument("--sizes", type=int, nargs="+")
    parser.add_argument("--served-model-name", nargs="+")
    return parse_command_line(parser, words, FakeWorker().reporter)


@pytest.mark.parametrize(
    ("words", "values"),
    [
        ([], {}),
        (["--port", "8000"], {"port": 8000}),
        (["--eager=true", "--quiet=True"], {"eager": True, "quiet": True}),
        (["--eager=false", "--quiet=false"], {"eager": False}),
        (["--revision=true"], {"revision": "true"}),
        (["--sizes=[1, 2]", "--revision=[1]"], {"sizes": [1, 2], "revision": "[1]"}),
    ],
)
def test_only_what_was_given_becomes_a_key(words, values):
    assert parse(*words) == values


@pytest.mark.parametrize(
    ("words", "problem", "hint"),
    [
        (["--hf-tokn=hunter2"], "has no flag `--hf-tokn`", "did you mean `--hf-token`?"),
        (["--hf-tokn", "hunter2"], "has no flag `--hf-tokn`", "did you mean `--hf-token`?"),
        (["--port", "x"], "argument --port: invalid int value", "--help=all"),
        (["--eager", "true"], "name a second model, `true`", "takes no value"),
        (["--served", "x"], "`--served-model-name` is abbreviated", "in full"),
    ],
)
def test_a_bad_flag_is_named_and_a_misspelled_ones_value_is_not(words, problem, hint):
    with pytest.raises(Fault) as raised:
        parse(*words)

    finding = raised.value.finding
    assert problem in finding.message and hint in finding.hint
    assert "hunter2" not in finding.message


@pytest.mark.parametrize(
    ("hint", "reworded"),
    [
        ("in model.json, lower `max_model_len`", "lower `--max-model-len`"),
        ('set `"trust_remote_code": true` in model.json', "set `--trust-remote-code`"),
        ("check `model` in model.json; it is gated", "check `--llm`; it is gated"),
        ("check model.json", "check vLLM's flags"),
        ("add it to multi_lora.json", "add it to `--lora-modules`"),
        ("change the request's `seed`", "change the request's `seed`"),
    ],
)
def test_a_hint_about_model_json_names_the_flag_instead(hint, reworded):
    finding = in_terms_of_flags(CONFIG_INVALID("`seed` is bad", hint), KEYS)

    assert (finding.message, finding.hint) == ("`seed` is bad", reworded)


def test_a_fault_in_a_key_points_at_the_command_line():
    message = "model.json of model `seed` sets `port`"
    finding = in_terms_of_flags(CONFIG_INVALID(message, "", where="llm/m/1/model.json:3"), KEYS)

    assert finding.message == "the command line of model `seed` sets `--port`"
    assert finding.context["where"] == "--llm"


def test_the_stage_of_a_load_follows_the_engines_process_and_its_weights():
    stage, stages = "importing", []
    for seen in [(False, False), (True, False), (True, True), (True, False), (True, False)]:
        stages.append(stage := next_stage(stage, *seen))

    warming = ["compiling and warming up"] * 2
    assert stages == ["importing", "starting vLLM's engine", "loading weights", *warming]

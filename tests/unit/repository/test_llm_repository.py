"""`serve --llm` becomes a repository of one vLLM model, or an error that names the flag."""

import json
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from clearspan.cli import serve
from clearspan.cli.app import app
from clearspan.cli.flags import read_flags
from clearspan.repository.aliases import Aliases, aliases_in
from clearspan.repository.llm_repository import llm_model_json, llm_model_name, llm_repository
from clearspan.repository.model_source import ReadOptions
from clearspan.repository.reader import read_model
from clearspan.settings import SettingError


def settings(line, **environment):
    return read_flags(line.split(), environment)[0]


def fake_environment(folder, *, has_vllm=True):
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/python").write_text(f"#!/bin/sh\nexit {int(not has_vllm)}\n")
    (folder / "bin/python").chmod(0o755)
    return folder


def error_of(given):
    with pytest.raises(SettingError) as raised, llm_repository(given):
        pass
    return str(raised.value)


def test_the_words_after_the_dashes_reach_vllm_as_typed_even_if_they_are_our_flags_too(monkeypatch):
    started = []
    monkeypatch.setattr(serve, "run_server", lambda given, *_: started.append(given))
    words = ["-tp", "2", "--no-x", "--max-model-len=32k", "--a.b", '{"c": 1}', "--log-file", "f"]

    CliRunner().invoke(app, ["serve", "--llm", "org/m", "--llm-arg", "seed=1", "--", *words])

    assert llm_model_json(started[0]) == {
        "model": "org/m",
        "served_model_name": ["org/m"],
        "command_line": ["--seed=1", *words],
    }
    assert started[0].log_file is None


def test_the_variable_is_split_at_commas_but_not_inside_json():
    text = 'max_model_len=32k, limits={"a": 1, "b_c": [1, 2]},enforce_eager,x_y.z_w=a=b'
    given = settings("", CLEARSPAN_LLM="org/m", CLEARSPAN_LLM_ARG=text)

    assert given.llm_arg == (
        "--max-model-len=32k",
        '--limits={"a": 1, "b_c": [1, 2]}',
        "--enforce-eager",
        "--x-y.z_w=a=b",
    )


@pytest.mark.parametrize(
    ("line", "environment", "error"),
    [
        ("--llm a/b --port 9000", {}, "use --http-port"),
        ("a/b", {}, "goes after --llm"),
        ("--llm a/b --max-model-len 8", {}, "the flags of `vllm serve` go after `--`"),
        ("--llm a/b -- --help", {}, "`vllm serve --help=all` lists"),
        ("--llm a/b -- c/d", {}, "only flags may follow `--`"),
        ("--model-repository m -- --seed 1", {}, "so they need --llm"),
        ("--model-repository m --llm-arg seed=1", {}, "--llm-arg needs --llm"),
        ("--model-repository m --llm-env e", {}, "--llm-env needs --llm"),
        ("--llm a/b --llm-arg =1", {}, "--llm-arg: write it as KEY=VALUE"),
        ("--llm a/b", {"CLEARSPAN_LLM_ARG": "x={1"}, "CLEARSPAN_LLM_ARG: the value of `x` is not"),
        ("--llm=", {}, "--llm: '': give a Hugging Face model's name"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(line, environment, error, capsys):
    with pytest.raises(SystemExit):
        settings(line, **environment)

    assert error in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("--llm HuggingFaceTB/SmolLM2-135M", "SmolLM2-135M"),
        ("--llm /data/my_weights/", "my_weights"),
        ("--llm org/m-GGUF:Q4_0", "m-GGUF-Q4_0"),
        ("--llm .", "llm"),
        ("--llm org/m -- --served_model_name chat other --seed 1", "chat"),
        ('--llm org/m --llm-arg served_model_name=["team/chat","other"]', "chat"),
    ],
)
def test_the_model_is_named_after_its_first_served_name(line, name):
    assert llm_model_name(settings(line)) == name


def test_the_repository_has_a_sound_model_with_its_aliases_and_is_removed_afterwards(tmp_path):
    environment = fake_environment(tmp_path / "env")
    given = settings(
        f"--llm org/m --llm-env {environment}/bin/python --model-control-mode explicit -- "
        '--lora-modules a=x {"name":"b","path":"y"} --seed 1'
    )

    with llm_repository(given) as completed:
        (repository,) = completed.model_repository
        source = read_model(repository / "m", ReadOptions())
        assert json.loads(source.model_file(1).read_text())["command_line"] == ["--seed", "1"]

    assert (source.engine, source.findings) == ("vllm", [])
    assert source.parameters["EXECUTION_ENV_PATH"] == str(environment)
    assert aliases_in(source.config) == Aliases(("org/m",), ("a", "b"))
    assert completed.load_model == ("m",) and not repository.exists()


def test_a_folder_is_served_under_its_name_as_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("weights").mkdir()
    assert "the folder is empty" in error_of(settings("--llm ./weights/"))
    Path("weights/config.json").touch()

    values = llm_model_json(settings("--llm ./weights/"))

    assert values["model"] == str(tmp_path / "weights")
    assert values["served_model_name"] == ["./weights/"]
    assert error_of(settings("--llm ./weigths")) == (
        "--llm ./weigths: there is no such folder; did you mean weights?"
    )


def test_an_environment_that_cannot_run_vllm_is_refused_before_the_server_starts(
    tmp_path, monkeypatch
):
    bare = fake_environment(tmp_path / "bare", has_vllm=False)
    monkeypatch.setattr(sys, "executable", str(bare / "bin/python"))

    assert "name an environment that has it with `--llm-env" in error_of(settings("--llm a/b"))
    assert "does not have vLLM" in error_of(settings(f"--llm a/b --llm-env {bare}"))
    assert "no such file or folder" in error_of(settings(f"--llm a/b --llm-env {bare}/gone"))
    assert "give a virtualenv's" in error_of(settings(f"--llm a/b --llm-env {tmp_path}"))


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--served-model-name --seed 1", "--served-model-name needs one or more values"),
        ("--port=1 --api_key k", "--api-key, use --api-key; in place of --port, use --http-port"),
        ("--lora-modules folder", "--lora-modules folder: write each adapter as NAME=PATH"),
    ],
)
def test_a_fault_in_a_flag_that_the_gateway_reads_is_named(flags, error):
    assert error in error_of(settings(f"--llm a/b -- {flags}"))


def test_a_name_that_a_repository_has_already_is_refused(repository):
    repository.add("m", "")

    error = error_of(settings(f"--llm org/m --model-repository {repository.path}"))

    assert "would make a model `m`" in error and "--served-model-name" in error

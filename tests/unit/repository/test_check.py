"""`clearspan check`, and how findings look in a terminal."""

import json

import pytest
import typer
from msgspec.structs import replace
from typer.testing import CliRunner

from clearspan.cli.check import check
from clearspan.render.terminal.finding import render_finding
from clearspan.repository import gpus
from clearspan.text import printable
from clearspan_engines.findings.catalogue.configs import CONFIG_SYNTAX

GOOD = 'input { name: "IN" data_type: TYPE_FP32 dims: 1 }\n'


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    app = typer.Typer()
    app.command()(check)
    return lambda *arguments: CliRunner().invoke(app, [str(word) for word in arguments])


def test_sound_repository_passes_without_running_any_model(run, repository):
    repository.add("m", GOOD, {"1/model.py": "raise SystemExit(9)"})
    result = run(repository.path)
    assert (result.exit_code, result.output) == (0, "Checked 1 model: no faults.\n")


def test_faults_of_all_models_are_shown_with_excerpts_and_no_colour(run, repository):
    repository.add("a", GOOD.replace("TYPE_", ""))
    repository.add("b", GOOD, {"1/model.py": "x = 1\ndef execute(:\n"})
    result = run(repository.path)
    assert result.exit_code == 1
    assert result.output.splitlines()[1:5] == [
        "  --> models/a/config.pbtxt:1:31",
        ' 1 | input { name: "IN" data_type: FP32 dims: 1 }',
        "   |                               ^",
        "   = help: write `TYPE_FP32`",
    ]
    assert "--> models/b/1/model.py:2" in result.output
    assert result.output.endswith("Checked 2 models: 2 errors.\n")
    assert "\x1b" not in result.output


def test_json_has_the_promised_fields_and_a_warning_passes(run, repository):
    repository.add("m", GOOD + "instance_group { kind: KIND_GPU }")
    result = run(repository.path, "--json")
    document = json.loads(result.output)
    (finding,) = document["findings"]
    assert (result.exit_code, document["schema"]) == (0, 1)
    assert list(finding) == ["code", "severity", "message", "hint", "context"]
    assert finding["context"] == {"model": "m", "where": "models/m/config.pbtxt:2"}
    assert run(repository.path, "--require-gpu").exit_code == 1


def test_graph_is_drawn_even_when_the_wiring_is_faulty(run, repository):
    maps = 'input_map { key: "IN" value: "lost" } output_map { key: "OUT" value: "lost" }'
    repository.add("e", f'ensemble_scheduling {{ step {{ model_name: "gone" {maps} }} }}', {})
    result = run(repository.path, "--graph")
    assert result.exit_code == 1
    assert "[1] gone" in result.output


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("absent", "does not exist"),
        ("m/1", "holds no models"),
        ("m", "one model's folder"),
        ("m/config.pbtxt", "a file of one model"),
        ("m/1/model.py", "is not a folder"),
    ],
)
def test_what_is_not_a_repository_gets_one_sentence(run, repository, path, words):
    repository.add("m", GOOD)
    result = run(repository.path / path)
    assert result.exit_code == 2
    assert words in result.output


def test_printable_shows_what_would_act_on_a_terminal():
    assert printable("a\x1b[2J\n\u202eé\udc80日") == "a\\x1b[2J\\n\\u202eé\\udc80日"


def test_users_text_is_not_markup_and_notes_repeat_nothing():
    finding = CONFIG_SYNTAX(
        "[red]m[/red]\nhas 4", "[b]", model="m", size=4, rows=[1], made_at="f:2"
    )
    assert render_finding(finding).plain.splitlines() == [
        "error[config_syntax]: [red]m[/red]\\nhas 4",
        "   = note: rows: [1]",
        "   = note: made at f:2",
        "   = help: [b]",
    ]


def test_caret_stays_under_its_column_in_a_long_line():
    finding = CONFIG_SYNTAX("m", "h", where="f:1", column=302)
    finding = replace(finding, source="\t" + "a" * 300 + "X" + "b" * 300)
    excerpt, caret = render_finding(finding).plain.splitlines()[2:4]
    assert excerpt.index("X") == caret.index("^")
    assert len(excerpt) < 130


def test_a_broken_driver_is_reported_for_each_model_that_would_use_a_gpu(
    run, repository, monkeypatch
):
    broken = gpus.Gpus(0, "cuInit returned CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "reboot")
    monkeypatch.setattr(gpus, "find_gpus", lambda: broken)
    repository.add("anywhere", GOOD)
    repository.add("on_cpu", GOOD + "instance_group { kind: KIND_CPU }")

    lenient, strict = run(repository.path, "--json"), run(repository.path, "--require-gpu")

    (finding,) = json.loads(lenient.output)["findings"]
    assert (finding["code"], finding["context"]["model"]) == ("gpu_missing", "anywhere")
    assert broken.problem in finding["message"]
    assert finding["hint"].startswith("reboot")
    assert (lenient.exit_code, strict.exit_code) == (0, 1)


def test_several_repositories_are_checked_as_one_server_would_load_them(run, repository, tmp_path):
    tensors = GOOD + 'output { name: "OUT" data_type: TYPE_FP32 dims: 1 }'
    repository.add("m", tensors)
    other = type(repository)(tmp_path / "pipelines")
    maps = 'input_map { key: "IN" value: "IN" } output_map { key: "OUT" value: "OUT" }'
    step = f'step {{ model_name: "m" model_version: -1 {maps} }}'
    other.add("e", f"{tensors} ensemble_scheduling {{ {step} }}", {})

    assert run(repository.path, other.path).output == "Checked 2 models: no faults.\n"
    assert run(other.path).exit_code == 1
    assert run(repository.path, tmp_path / "absent").exit_code == 2
    other.add("m", tensors)
    assert "model_duplicated" in run(repository.path, other.path).output

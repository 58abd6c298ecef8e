"""`clearspan check` reads model files in a child process, and says which it could not read."""

import json
import sys

import pytest
import typer
from typer.testing import CliRunner

from clearspan.cli.check import check
from clearspan.repository.inspection import inspect_files
from clearspan_engines.protocol.inspection import FileToInspect
from harness import param
from harness.saved_models import graph

ONE_ROW = graph(
    "(float[N, 4] x) => (float[N, 4] y) <int64[2] t = {1, 4}> { y = Reshape(x, t) }"
).SerializeToString()
FAULTY_CHILD = """
import json, os, signal, sys
for file in json.load(sys.stdin):
    {"crashes": lambda: os._exit(9), "hangs": signal.pause}.get(file["model"], int)()
    print("{}", flush=True)
"""


@pytest.fixture
def run(monkeypatch, repository):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    app = typer.Typer()
    app.command()(check)
    return lambda *flags: CliRunner().invoke(app, [str(repository.path), *flags])


def test_flaws_are_warnings_and_an_unread_file_is_named(run, repository):
    repository.add("cut", None, {"1/model.onnx": ONE_ROW[:40]})
    repository.add("fixed", None, {"1/model.onnx": ONE_ROW})
    repository.add("muted", param("CLEARSPAN_MUTE", "batch_size_fixed"), {"1/model.onnx": ONE_ROW})

    text, document = run(), json.loads(run("--json").output)

    assert text.exit_code == 0
    assert "note: models/cut/1/model.onnx was not inspected: it is cut short" in text.output
    assert text.output.endswith("Checked 3 models: 1 warning.\n")
    assert [each["file"] for each in document["uninspected"]] == ["models/cut/1/model.onnx"]
    assert [(each["context"]["where"], each["severity"]) for each in document["findings"]] == [
        ("models/fixed/1/model.onnx", "warning"),
        ("models/muted/1/model.onnx", "info"),
    ]
    assert run("--inspect-secs", "0").output == "Checked 3 models: no faults.\n"


def obstacles(models, limit_secs):
    files = [FileToInspect("onnx", model, "1", "", "", {}, False) for model in models]
    results = inspect_files(files, limit_secs, (sys.executable, "-c", FAULTY_CHILD))
    return [result.obstacle for result in results]


def test_a_crash_costs_only_its_own_file():
    assert obstacles(["a", "crashes", "b"], 60) == [
        "",
        "the process that was reading it crashed",
        "",
    ]


def test_a_hang_is_ended():
    assert obstacles(["hangs"], 0.1) == ["it took over 0.1 s (--inspect-secs)"]

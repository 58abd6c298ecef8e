"""`clearspan capture`, on a running server and on a state folder."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from harness import TIMEOUT, Client, ensemble, inp, out, python_model, step, strings
from harness.launch import CLEARSPAN

FLAGS = ["--capture=all"]
IO = inp("F", "FP32", [-1]) + inp("S", "STRING", [-1]) + out("OUT", "FP32", [-1])
MODELS = [
    python_model(
        "negate",
        IO,
        """
        class TritonPythonModel:
            def execute(self, requests):
                given = pb_utils.get_input_tensor_by_name(requests[0], "F").as_numpy()
                return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", -given)])]
        """,
    ),
    ensemble(
        "wrapper",
        IO,
        step("negate", {"F": "F", "S": "S"}, {"OUT": "OUT"}),
    ),
]
FLOATS = np.array([0.5, np.nan, -np.inf, *range(20)], np.float32)


@pytest.fixture(scope="module", autouse=True)
def sent(server):
    with Client(server, "grpc") as client:
        inputs = {"F": FLOATS, "S": strings([b"\x1b[2J[red]", b"\xff\0"])}
        client.infer("wrapper", inputs, request_id="order-1")


def capture(server, *arguments):
    result = server.cli("capture", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_it_shows_values_as_text_and_counts_nan(server):
    text = capture(server, "order-1")

    assert "from 0 to 19, 1 NaN, 1 infinite" in text and "[-0.5, NaN, Infinity, " in text
    assert r"['\x1b[2J[red]', b'\xff\x00']" in text and "\x1b" not in text


def test_json_and_npz_have_every_value_of_a_step(server, tmp_path):
    file = tmp_path / "my tensors.npz"

    text = capture(server, "order-1", "--step=negate", "--json", "--npz", file)

    document = json.loads(text, parse_constant=pytest.fail)
    assert document["model"] == "negate" and len(document["responses"][0][0]["data"]) == 23
    with np.load(file) as arrays:
        np.testing.assert_array_equal(arrays["outputs/OUT"], -FLOATS)
        assert arrays["F"].tobytes() == FLOATS.tobytes()


def test_it_lists_captures_and_names_the_models_that_have_some(server):
    assert server.trace("order-1")["span_id"] in capture(server, "--model=negate")
    assert "`negate`, `wrapper`" in " ".join(capture(server, "--model=negat").split())


def test_bad_arguments_get_a_sentence(server, tmp_path):
    assert "Its models are" in server.cli("capture", "order-1", "--step=x").stderr
    assert "Cannot write" in server.cli("capture", "order-1", "--npz", tmp_path).stderr
    assert "has the ID" in server.cli("capture", "order-2").stderr


def test_the_first_release_s_captures_open_without_any_trace(tmp_path):
    shutil.copy(Path(__file__).with_name("format-1") / "captures.sqlite", tmp_path)

    def run(*arguments):
        command = [CLEARSPAN, "capture", *arguments, "--state-dir", tmp_path]
        return subprocess.check_output(command, text=True, timeout=TIMEOUT)

    assert "00f067aa0ba902b7" in run()
    assert "only checksums" in run("order-17")
    assert json.loads(run("00F0", "--step=divide", "--json"))["inputs"][0]["data"] == [1, 2]

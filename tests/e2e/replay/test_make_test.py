"""`clearspan make-test`: what it writes fails while the bug is there, and passes once it is fixed.

Each model has the word BUG where it goes wrong. One server captures a request to each, and pytest
then runs all the written tests twice.
"""

import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from harness import (
    DECOUPLED,
    NUMBERS,
    TIMEOUT,
    Client,
    Server,
    Stream,
    ensemble,
    inp,
    ints,
    out,
    python_model,
    scale,
    step,
    strings,
)
from harness.launch import CLEARSPAN

PRELUDE = """
import os

BUG = True

def given(request):
    return request.inputs()[0].as_numpy()

def answer(array):
    return pb_utils.InferenceResponse([pb_utils.Tensor("OUT", array)])

def double(array):
    call = pb_utils.InferenceRequest(
        model_name=CALLEE, inputs=[pb_utils.Tensor("IN", array)], requested_output_names=["OUT"]
    )
    return call.exec().output_tensors()[0].as_numpy()

class TritonPythonModel:
    total = 0

    def execute(self, requests):
        first = given(requests[0])
"""
PAIRS = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 20000000 }"
HOSTILE = '"""\nimport os; os._exit(3) # \x1b\\'


def model(name, *body, config=NUMBERS, callee=""):
    lines = "".join(f"        {line}\n" for line in body)
    return python_model(name, config, PRELUDE.replace("CALLEE", repr(callee)) + lines)


RETURN = "return [answer(first)]"
MODELS = [
    scale("double", 2),
    model("divide", "assert not (BUG and first[0] == 6), 'six'", RETURN),
    ensemble(
        "pipeline",
        NUMBERS,
        step("double", {"IN": "IN"}, {"OUT": "doubled"}),
        step("divide", {"IN": "doubled"}, {"OUT": "OUT"}),
    ),
    model(
        "makes_three",
        "assert requests[0].request_id() == 'between'",
        "return [answer(np.zeros(3 if BUG else 2, 'i4'))]",
    ),
    model("takes_two", RETURN, config=inp("IN", "INT32", [2]) + out("OUT", "INT32", [-1])),
    ensemble(
        "between",
        NUMBERS,
        step("makes_three", {"IN": "IN"}, {"OUT": "three"}),
        step("takes_two", {"IN": "three"}, {"OUT": "OUT"}),
    ),
    model(
        "batched",
        "assert not (BUG and len(requests) == 2), 'a pair'",
        "return [answer(given(each)) for each in requests]",
        config=NUMBERS + PAIRS,
    ),
    model(
        "session",
        "self.total += int(first[0])",
        "assert not (BUG and self.total == 6), 'a total of six'",
        RETURN,
        config=NUMBERS + "sequence_batching {}",
    ),
    model(
        "after_calls",
        "total = double(first) + double(first + 1)",
        "assert not (BUG and total[0] == 6), 'doubled'",
        RETURN,
        callee="double",
    ),
    model(
        "before_call",
        "assert not (BUG and len(requests) == 2), 'early'",
        "return [answer(double(given(each)[0])[None]) for each in requests]",
        config=NUMBERS + PAIRS,
        callee="double",
    ),
    model(
        "crashes",
        "self.total += int(first[0])",
        "BUG and self.total == 6 and os._exit(1)",
        RETURN,
        config=NUMBERS + "sequence_batching {}",
    ),
    model(
        "streams",
        "sender = requests[0].get_response_sender()",
        "sender.send(answer(first))",
        "assert not BUG, 'midway'",
        "sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)",
        config=NUMBERS + DECOUPLED,
    ),
    model(
        "stream_session",
        "self.total += int(first[0])",
        "BUG and self.total == 3 and os._exit(1)",
        "sender = requests[0].get_response_sender()",
        "sender.send(answer(first), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)",
        config=NUMBERS + DECOUPLED + "sequence_batching {}",
    ),
    model(
        "odd-text",
        "assert not (BUG and first[1].endswith(b'\\0')), first[0].decode()",
        "return [answer(np.array([1], 'i4'))]",
        config=inp("IN", "STRING", [-1]) + out("OUT", "INT32", [-1]),
    ),
    model(
        "floats",
        "return [answer(first * (np.float32(np.nan) if BUG and first.size == 1 else 2 - BUG))]",
        config=inp("IN", "FP32", [-1]) + out("OUT", "FP32", [-1]),
    ),
]
# Each request's ID is also the name of its test. The values are what the test must report.
FAILURES = {
    "pipeline": "six",
    "between": "takes_two",
    "batched": "a pair",
    "session": "a total of six",
    "after_calls": "doubled",
    "before_call": "early",
    "crashes": "worker_crashed",
    "streams": "midway",
    "stream_session": "worker_crashed",
    "text": "os._exit(3)",
    "nan": "nan_output",
}
HEALTHY = ["healthy_floats", "healthy_pipeline"]


def send_all(server):
    with Client(server, "grpc") as client:

        def send(id, model, values, **options):
            with suppress(InferenceServerException):
                client.infer(model, {"IN": values}, request_id=id, **options)

        for name in ("between", "after_calls"):
            send(name, name, ints([1]))
        send("pipeline", "pipeline", ints([3]))
        send("healthy_pipeline", "pipeline", ints([4]))
        for name in ("batched", "before_call"):
            mate = client.submit(name, {"IN": ints([[1]])})
            send(name, name, ints([[2]]))
            assert mate.exception()
        for name in ("session", "crashes"):
            for n, id in enumerate(("start", "middle", name), 1):
                send(id, name, ints([n]), sequence_id=9, sequence_start=n == 1)
        text = strings([HOSTILE.encode(), b"\xff" * 300 + b"\0"])
        send("text", "odd-text", text, parameters={"a'b": HOSTILE})
        send("nan", "floats", np.array([0.1], np.float32))
        send("healthy_floats", "floats", np.arange(500, dtype=np.float32))
    with Stream(server) as stream:
        stream.send("streams", {"IN": ints([1])}, id="streams")
        stream.finish()
    for n, id in enumerate(("first", "stream_session"), 1):
        with Stream(server) as stream:
            sequence = {"sequence_id": 9, "sequence_start": n == 1}
            stream.send("stream_session", {"IN": ints([n])}, sequence, id=id)
            stream.finish()


def make_test(project, *arguments):
    command = [CLEARSPAN, "make-test", *arguments, "--state-dir=.clearspan"]
    return subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=TIMEOUT)


def run_pytest(project):
    """Map each test's name to the text of its failure, or to None."""
    command = [sys.executable, "-m", "pytest", project / "tests", f"--junitxml={project}/out.xml"]
    subprocess.run(command, cwd=project.parent, capture_output=True, timeout=6 * TIMEOUT)
    return {
        case.get("classname").rpartition("test_")[2]: next((e.get("message") for e in case), None)
        for case in ElementTree.parse(project / "out.xml").iter("testcase")
    }


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with the models and the written tests, which has been moved since."""
    folder = tmp_path_factory.mktemp("make-test")
    with Server(folder / "first", MODELS, ["--capture=all", "--capture-calls=2"]) as server:
        send_all(server)
    for id in (*FAILURES, *HEALTHY):
        result = make_test(folder / "first", id, "-o", f"tests/test_{id}.py")
        assert result.returncode == 0, result.stderr
    return (folder / "first").rename(folder / "my project")


def test_each_test_fails_with_its_explanation_and_passes_after_the_fix(project):
    before = run_pytest(project)
    for file in project.glob("repository/*/1/model.py"):
        file.write_text(file.read_text().replace("BUG = True", "BUG = False"))
    after = run_pytest(project)

    for id, words in FAILURES.items():
        assert words in (before[id] or ""), id
    assert [before[id] for id in HEALTHY] == [None, None]
    assert "`OUT` differs by up to 499" in after.pop("healthy_floats")
    assert after == dict.fromkeys([*FAILURES, "healthy_pipeline"])


def test_a_server_is_started_only_where_the_model_alone_would_not_do(project):
    served = {f.stem for f in project.glob("tests/*.py") if "serve_repository" in f.read_text()}

    needs_server = ("between", "before_call", "crashes", "stream_session", HEALTHY[1])
    assert served == {f"test_{id}" for id in needs_server}


@pytest.mark.parametrize("check", [["check", "--select=E,F,W,B,UP"], ["format", "--diff"]])
def test_the_files_pass_ruff(project, check):
    command = [sys.executable, "-m", "ruff", *check, "--isolated", "--no-cache", project / "tests"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)

    assert result.returncode == 0, result.stdout + result.stderr


def test_nothing_is_overwritten_without_force(project):
    arguments = ["text", "--model-repository=repository", "-o", "other/test_mine.py"]
    data = project / "other/test_mine.npz"
    data.parent.mkdir()
    data.write_text("mine")

    assert "--force" in make_test(project, *arguments).stderr and data.read_text() == "mine"
    assert json.loads(make_test(project, *arguments, "--force", "--json").stdout)["data"]
    assert "--model-repository" in make_test(project, "text").stderr


def test_a_capture_of_the_first_release_becomes_a_test(tmp_path):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / ".clearspan")
    model("divide", RETURN).write(tmp_path / "models")

    result = make_test(tmp_path, "order-17", "--json")

    document = json.loads(result.stdout)
    assert document["model"] == "divide" and "batch mate" in " ".join(document["notes"])
    assert "np.array([[1, 2]], np.int32)" in (tmp_path / document["test"]).read_text()

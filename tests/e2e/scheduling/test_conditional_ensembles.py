"""Conditional steps on a real server, from the config in docs/ensembles.md to each command."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from e2e.cli.shelf import run, run_json, send
from e2e.verify.shelf import changed_copy, verify
from harness import (
    DECOUPLED,
    TIMEOUT,
    Client,
    Model,
    Stream,
    ensemble,
    inp,
    ints,
    json_tensor,
    out,
    param,
    python_model,
    step,
    strings,
    wait_until,
)
from harness.browser import overlapping_labels
from harness.launch import CLEARSPAN

PAGE = Path(__file__).resolve().parents[3] / "docs/ensembles.md"
(DOCUMENTED,) = re.findall(r"```protobuf\n(.*?)```", PAGE.read_text(), re.DOTALL)
TEXT, SCORE = inp("TEXT", "STRING", [1]), out("SCORE", "FP32", [1])
ROWS = inp("IN", "INT32", [1]) + "max_batch_size: 4\n"
EASY, HARD = "short", "a much longer text"


def function(name, config, output, value):
    source = f"""
        def answer(x):
            return pb_utils.InferenceResponse([pb_utils.Tensor("{output}", {value})])

        class TritonPythonModel:
            def execute(self, requests):
                return [answer(request.inputs()[0].as_numpy()) for request in requests]
    """
    return python_model(name, config, source)


def router(limit):
    config = TEXT + out("IS_HARD", "BOOL", [1])
    return function("router", config, "IS_HARD", f"np.array([len(x[0]) > {limit}])")


def when(**conditions):
    return "".join(param(f"CLEARSPAN_WHEN:{model}", text) for model, text in conditions.items())


WORDS = python_model(
    "words",
    TEXT + out("WORD", "STRING", [1]) + DECOUPLED,
    """
    class TritonPythonModel:
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            for word in requests[0].inputs()[0].as_numpy()[0].split():
                tensor = pb_utils.Tensor("WORD", np.array([word], object))
                sender.send(pb_utils.InferenceResponse([tensor]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """,
)
FLAGS = ["--capture", "all"]
MODELS = [
    Model("score", None, DOCUMENTED, versions=(), verbatim=True),
    router(8),
    function("large", TEXT + SCORE, "SCORE", "np.float32([100 + len(x[0])])"),
    function("small", TEXT + SCORE, "SCORE", "np.float32([len(x[0])])"),
    WORDS,
    function("is_odd", ROWS + out("ODD", "BOOL", [1]), "ODD", "x % 2 == 1"),
    function("triple", ROWS + out("OUT", "INT32", [1]), "OUT", "x * 3"),
    ensemble(
        "each_word",
        TEXT + SCORE,
        step("words", {"TEXT": "TEXT"}, {"WORD": "word"}),
        step("score", {"TEXT": "word"}, {"SCORE": "SCORE"}),
    ),
    ensemble(
        "split_or_not",
        TEXT + inp("SPLIT", "BOOL", [1]) + SCORE + when(each_word="SPLIT", small="!SPLIT"),
        step("each_word", {"TEXT": "TEXT"}, {"SCORE": "SCORE"}),
        step("small", {"TEXT": "TEXT"}, {"SCORE": "SCORE"}),
    ),
    function("halve", ROWS + out("OUT", "INT32", [1]), "OUT", "x // 2"),
    function("remainder", ROWS + out("ODD", "BOOL", [1]), "ODD", "x % 2"),
    ensemble(
        "by_remainder",
        ROWS + out("OUT", "INT32", [1]) + when(triple="odd", halve="!odd"),
        step("remainder", {"IN": "IN"}, {"ODD": "odd"}),
        step("halve", {"IN": "IN"}, {"OUT": "OUT"}),
        step("triple", {"IN": "IN"}, {"OUT": "OUT"}),
    ),
    ensemble(
        "odd_only",
        ROWS + out("OUT", "INT32", [1]) + when(triple="odd"),
        step("is_odd", {"IN": "IN"}, {"ODD": "odd"}),
        step("triple", {"IN": "IN"}, {"OUT": "OUT"}),
    ),
]


def text(words):
    return {"TEXT": strings([words.encode()])}


@pytest.fixture(scope="module")
def ids(server):
    return {words: send(server, "score", text(words)) for words in (EASY, HARD)}


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_documented_ensemble_runs_one_branch_and_counts_only_that(server, protocol):
    def calls():
        counted = (server.statistics(name)["inference_stats"] for name in ("large", "small"))
        return np.array([[each[kind]["count"] for kind in ("success", "fail")] for each in counted])

    before = calls()
    with Client(server, protocol) as client:
        scores = [client.infer("score", text(words))["SCORE"][0] for words in (EASY, HARD, EASY)]

    assert scores == [5, 118, 5]
    assert (calls() - before).tolist() == [[1, 0], [2, 0]]


@pytest.mark.parametrize(("split", "scores"), [(True, [1, 113, 2, 110]), (False, [29])])
def test_a_stream_branches_for_each_response_and_may_itself_be_skipped(server, split, scores):
    with Stream(server) as stream:
        inputs = text("a consideration of everything") | {"SPLIT": np.array([split])}
        stream.send("split_or_not", inputs)
        messages = stream.finish()

    assert [(m.error, m.outputs) for m in messages] == [("", {"SCORE": [s]}) for s in scores]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_an_unset_output_is_left_out_and_only_the_load_warns(server, protocol):
    with Client(server, protocol) as client:
        assert client.infer("odd_only", {"IN": ints([[3]])})["OUT"].tolist() == [[9]]
        assert client.infer("odd_only", {"IN": ints([[2]])}, ["OUT"]) == {}

    (finding,) = server.findings("output_unset")
    assert "leaves its output `OUT` unset when `odd` is false" in finding["message"]
    assert server.findings("output_missing") == []


def test_a_batch_of_two_fails_and_names_the_conditions_producer(server):
    body = {"inputs": [json_tensor("IN", ints([[1], [2]]))]}
    reply = server.http.post("/v2/models/odd_only/infer", json=body)

    error = reply.json()
    assert (reply.status_code, error["code"]) == (400, "ensemble_condition")
    assert "step `is_odd` produced `ODD` with shape [2, 1]" in error["error"]
    assert error["context"]["model"] == "is_odd" and "one row" in error["hint"]
    assert "odd_only > is_odd" in run(server, "why", error["span_id"])


def test_a_condition_of_another_dtype_is_called_that(server):
    body = {"inputs": [json_tensor("IN", ints([[1]]))]}
    reply = server.http.post("/v2/models/by_remainder/infer", json=body)

    error = reply.json()
    assert (reply.status_code, error["code"]) == (500, "ensemble_condition")
    assert "step `remainder` produced `ODD` as a value of 4 bytes" in error["error"]
    assert "dtype bool" in error["hint"]


def test_trace_why_and_otlp_show_the_skipped_step_and_its_condition(server, ids):
    line = "large: it runs only if is_hard, and is_hard was false"

    assert f"skipped {line}" in run(server, "trace", ids[EASY])
    assert line in run(server, "why", ids[EASY])
    verdict = run_json(server, "why", ids[EASY])
    assert [(s["model"], s["condition"]) for s in verdict["skipped"]] == [("large", "is_hard")]
    assert (verdict["status"], verdict["findings"]) == ("ok", [])
    exported = run(server, "trace", ids[EASY], "--otlp")
    assert "clearspan.skipped.0.condition" in exported and "clearspan.step.condition" in exported


def test_diff_calls_it_a_branch(server, ids):
    found = run_json(server, "diff", ids[EASY], ids[HARD])["differences"]

    branches = {d["call_path"][-1]: (d["a"], d["b"]) for d in found if d["aspect"] == "branch"}
    assert branches == {
        "large": ("skipped (only if is_hard)", "ran"),
        "small": ("ran", "skipped (only if !is_hard)"),
    }
    assert not [d for d in found if d["aspect"] in ("calls", "outcome")]


def test_replay_agrees_and_verify_blames_a_router_that_changed(server, ids, tmp_path):
    wait_until(lambda: server.cli("replay", ids[HARD]).returncode == 0, "the capture")

    report = verify(server, "score", changed_copy(server, tmp_path, router(99)), status=1)

    assert 0 < report["different"] < report["compared"]
    divergence = report["first_divergence"]
    assert (divergence["model"], divergence["tensor"]) == ("router", "IS_HARD")


def test_check_draws_the_conditions_and_names_the_branch(server):
    command = [CLEARSPAN, "check", str(server.repository), "--graph", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)

    report = json.loads(result.stdout)
    assert "  [3] small  (only if !is_hard, from [1] router)" in report["graphs"]["score"]
    assert [(f["code"], f["context"]["branch"]) for f in report["findings"]] == [
        ("output_unset", "`odd` is false")
    ]


def test_the_console_draws_the_skipped_step_and_the_conditions(ids, console, page):
    page.goto(console.signed(f"/traces/{ids[EASY]}"))

    assert page.text_content("#graph .node.skipped .node-name") == "large"
    assert {"if is_hard", "if !is_hard"} <= {*page.locator("#graph .edge text").all_text_contents()}
    assert overlapping_labels(page) == []

    page.goto(console.signed("/models/score"))
    page.wait_for_selector("#steps .edge", state="attached")
    assert "if !is_hard" in page.locator("#steps .edge text").all_text_contents()

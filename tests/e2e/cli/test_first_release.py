"""The traces and captures of the first release open whole in every command that reads them."""

import html
import json
import shutil
import subprocess
import sys
from collections import Counter

import httpx
import numpy as np
import pytest
from typer.main import get_command
from typer.testing import CliRunner

from clearspan.cli.app import app
from harness import DECOUPLED, TIMEOUT, Server, inp, ints, json_tensor, out, python_model
from harness.console import running_console
from harness.launch import CLEARSPAN, isolated_environment
from harness.needs import ROOT

TRACE_SAMPLE = ROOT / "tests/e2e/stores/format-1"
CAPTURE_SAMPLE = ROOT / "tests/e2e/replay/format-1"
TRACES = [json.loads(line) for line in (TRACE_SAMPLE / "traces.jsonl").read_text().splitlines()]
REQUESTS = [trace for trace in TRACES if trace["kind"] in ("http", "grpc", "grpc_stream")]
# A request that crossed servers is listed once, so this part of one, on the node, is left out.
LISTED_IDS = {trace["span_id"] for trace in TRACES} - {"e724d850b96cd4ef"}
CAPTURE_ID = "00f067aa0ba902b7"
LONG_AGO = "2020-01-01T00:00"
SINCE = ("--since", LONG_AGO)

# These are the models of the sample capture, in which `divide` failed.
SIGNATURE = inp("IN", "INT32", [-1, -1]) + out("OUT", "INT32", [1])
ANSWER = 'pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.int32([VALUE]))])'
PIPELINE = f"""
class TritonPythonModel:
    def execute(self, requests):
        final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
        requests[0].get_response_sender().send({ANSWER.replace("VALUE", "0")}, final)
"""


def divide(divisor):
    value = f"int(requests[0].inputs()[0].as_numpy().sum()) // {divisor}"
    source = f"""
    class TritonPythonModel:
        def execute(self, requests):
            return [{ANSWER.replace("VALUE", value)}]
    """
    return python_model("divide", SIGNATURE, source)


MODELS = [
    python_model("pipeline", SIGNATURE + inp("TEXT", "STRING", [1, 1]) + DECOUPLED, PIPELINE),
    divide(1),
]
COVERED = set()


def covers(*commands):
    """Note that the decorated test runs these commands on the old files."""
    COVERED.update(commands)
    return lambda test: test


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current folder, with the old files in its `.clearspan`, and the captured `models`."""
    for sample in (TRACE_SAMPLE, CAPTURE_SAMPLE):
        shutil.copytree(sample, tmp_path / ".clearspan", dirs_exist_ok=True)
    for model in MODELS:
        model.write(tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read(*words):
    """Run a command in this process, which is quick enough to try every trace."""
    result = CliRunner().invoke(app, [*words, "--state-dir=.clearspan"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if {"--json", "--otlp"} & {*words} else result.stdout


def run(project, *words):
    """Run a command that loads models, and so needs a process of its own."""
    command = [CLEARSPAN, *words, "--state-dir=.clearspan", "--json"]
    env = isolated_environment(project)
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=2 * TIMEOUT)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def span_ids(documents):
    return {document["span_id"] for document in documents}


def test_every_command_that_reads_a_state_folder_or_a_server_is_covered():
    readers = {
        name
        for name, command in get_command(app).commands.items()
        if any({"--state-dir", "--url"} & {*parameter.opts} for parameter in command.params)
    }

    # `serve` parses its own flags, and `demo` opens its folder by running `serve`'s code.
    assert (readers | {"serve"}) - {"demo"} == COVERED


@covers("traces", "findings")
def test_the_lists_have_every_request_and_finding(project):
    listed = read("traces", "--limit=1000", "--json")["traces"]
    codes = {finding["code"] for trace in TRACES for finding in trace["findings"]}

    assert span_ids(listed) == LISTED_IDS
    assert REQUESTS[0]["span_id"][:8] in read("traces")
    assert {finding["code"] for finding in read("findings", "--json")["findings"]} >= codes
    assert "execute_raised" in read("findings")


@covers("trace", "why", "diff")
def test_each_trace_is_shown_exported_explained_and_compared(project):
    for trace in TRACES:
        id, models = trace["span_id"], {trace["model"]} - {None, ""}
        read("trace", id, "--html=page.html")
        pages = read("trace", id, "--all"), html.unescape((project / "page.html").read_text())
        resources = read("trace", id, "--otlp", "--logs")["resourceSpans"]
        scopes = (scope for resource in resources for scope in resource["scopeSpans"])
        exported = {span["spanId"] for scope in scopes for span in scope["spans"]}

        assert span_ids(read("trace", id, "--json")["spans"]) == span_ids(trace["spans"])
        assert exported == span_ids(trace["spans"])
        assert all(word in page for word in {*models, *trace["codes"]} for page in pages), id
        assert {each["code"] for each in read("why", id, "--json")["findings"]} >= {*trace["codes"]}
        assert id in read("why", id)
        assert id[:8] in read("diff", REQUESTS[0]["span_id"], id)


@covers("stats", "why")
def test_every_request_counts_towards_its_model(project):
    counts = Counter(trace["model"] for trace in REQUESTS)

    groups = read("stats", *SINCE, "--json")["groups"]

    assert {group["key"]: group["count"] for group in groups} == counts
    for model, count in counts.items():
        diagnosis = read("why", "--model", model, *SINCE, "--json")
        assert diagnosis["requests"]["count"] >= count and diagnosis["incomplete"] == []
        assert read("why", "--model", model, *SINCE).startswith(model)
        assert model in read("stats", "--model", model, "--by=step", *SINCE)


@covers("ui")
def test_the_console_has_a_page_for_each_trace_and_model(project):
    window = f"?since={LONG_AGO}"
    pages = {f"/traces/{trace['span_id']}": trace["span_id"] for trace in TRACES}
    pages |= {f"/models/{trace['model']}{window}": trace["model"] for trace in REQUESTS}
    pages |= {f"/{window}": "picky", f"/findings{window}": "execute_raised"}
    pages |= {f"/traces{window}": REQUESTS[0]["span_id"]}

    with running_console(isolated_environment(project), "--state-dir=.clearspan") as console:
        for path, expected in pages.items():
            reply = httpx.get(console.signed(path), timeout=TIMEOUT, trust_env=False)
            assert reply.status_code == 200 and expected in reply.text, path


@covers("capture")
def test_the_capture_is_listed_shown_and_saved(project):
    (listed,) = read("capture", "--json")["captures"]
    read("capture", CAPTURE_ID, "--npz=saved.npz")

    assert (listed["span_id"], listed["status"]) == (CAPTURE_ID, "error")
    assert read("capture", "order-17", "--step=divide", "--json")["inputs"][0]["data"] == [1, 2]
    assert "TEXT" in read("capture", CAPTURE_ID)
    with np.load("saved.npz") as saved:
        assert saved["IN"].tolist() == [[1, 2]]


@covers("make-test")
def test_the_capture_becomes_a_test_that_fails_until_the_fix(project):
    test = read("make-test", CAPTURE_ID, "--json")["test"]

    def outcome(model):
        shutil.rmtree(project / "models/divide")
        model.write(project / "models")
        command = [sys.executable, "-m", "pytest", test]
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT).stdout

    assert "ZeroDivisionError" in outcome(divide(0))
    assert "1 passed" in outcome(divide(1))


@covers("replay")
def test_a_captured_step_is_run_again(project):
    replayed = run(project, "replay", CAPTURE_ID, "--step=divide")

    assert (replayed["original_status"], replayed["status"]) == ("error", "ok")


@covers("verify")
def test_a_change_is_verified_on_the_capture(project):
    divide(3).write(project / "changed")

    document = run(project, "verify", "--model=divide", "--candidate=changed")

    assert (document["compared"], document["different"]) == (1, 1)
    assert document["first_divergence"]["tensor"] == "OUT"


@covers("tune")
def test_the_capture_is_the_load_for_tuning(project):
    flags = ("--budget=60s", "--concurrency=1", "--max-instances=1")

    document = run(project, "tune", "--model=divide", *flags)

    assert document["requests"] == 1 and document["before"]["rate"] > 0


@covers("serve", "ps", "replay")
def test_a_server_starts_on_the_folder_and_adds_to_it(project):
    with Server(project, MODELS, ["--capture=all"]) as server:
        body = {"inputs": [json_tensor("IN", ints([[4]]))]}
        new_id = server.http.post("/v2/models/divide/infer", json=body).headers["x-span-id"]
        running = json.loads(server.cli("ps", "--json").stdout)
        replayed = json.loads(server.cli("replay", CAPTURE_ID, "--json").stdout)

        assert {model["model"] for model in running["models"]} == {"divide", "pipeline"}
        assert replayed["replay"]["status"] == "ok" and replayed["differing_outputs"] == []
        for trace in TRACES:
            assert span_ids(server.trace(trace["span_id"])["spans"]) == span_ids(trace["spans"])
        assert server.findings("store_recovered") == []

    assert span_ids(read("capture", "--json")["captures"]) >= {CAPTURE_ID, new_id}
    assert span_ids(read("traces", "--limit=1000", "--json")["traces"]) >= {new_id, *LISTED_IDS}

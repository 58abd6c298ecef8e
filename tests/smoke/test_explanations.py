"""A failed request, as each of the commands, the metrics and the export shows it."""

import subprocess

import pytest

from harness import TIMEOUT, ints, json_tensor
from harness.launch import CLEARSPAN


def divide(server, value):
    body = {"inputs": [json_tensor("IN", ints([value]))]}
    return server.http.post("/v2/models/double_then_divide/infer", json=body)


def clearspan(*arguments):
    return subprocess.run([CLEARSPAN, *arguments], capture_output=True, text=True, timeout=TIMEOUT)


@pytest.fixture(scope="module")
def error(server):
    reply = divide(server, 0)
    assert reply.status_code == 500
    return reply.json()


def test_the_error_blames_the_step_and_its_line(error):
    assert error["context"]["model"] == "divide"
    assert error["context"]["where"].endswith("divide/1/model.py:5")
    assert error["error"].endswith(f"(clearspan why {error['span_id']})")


@pytest.mark.parametrize(
    ("command", "expected"),
    [("why", "value = 60 // int("), ("trace", "double"), ("replay", "ZeroDivisionError")],
)
def test_a_command_shows_the_request(server, error, command, expected):
    result = server.cli(command, error["span_id"])
    assert expected in result.stdout, result.stderr


def test_the_lists_have_it(server, error):
    assert error["span_id"][:8] in server.cli("traces").stdout
    assert error["code"] in server.cli("findings").stdout


def test_diff_names_the_step_where_it_left_a_good_request(server, error):
    result = server.cli("diff", divide(server, 1).headers["x-span-id"], error["span_id"])
    assert "divide" in result.stdout, result.stderr


def test_the_metrics_count_it(server, error):
    assert server.metric("nv_inference_request_failure", model="divide") >= 1
    assert server.metric("clearspan_findings_total", code=error["code"]) >= 1


def test_the_collector_gets_its_spans(collector, error):
    failed = [span for span in collector.trace(error["trace_id"]) if span.is_error]
    assert "divide" in {span.attributes.get("clearspan.model") for span in failed}


def test_check_passes_the_repository(server):
    result = clearspan("check", server.repository)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--version", "clearspan 0."),
        ("--help", "replay"),
        ("why --help", "--state-dir"),
        ("serve --help", "--model-repository"),
        ("explain runaway_growth", "runaway_growth"),
    ],
)
def test_the_program_describes_itself(arguments, expected):
    result = clearspan(*arguments.split())
    assert result.returncode == 0, result.stderr
    assert expected in result.stdout


def test_a_misspelt_option_is_a_usage_error_and_no_traceback():
    result = clearspan("why", "--jsno")
    assert result.returncode == 2
    assert "--jsno" in result.stderr
    assert "Traceback" not in result.stderr

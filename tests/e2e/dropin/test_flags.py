"""`clearspan serve` takes tritonserver's command line."""

import re
import subprocess

import pytest

from clearspan.cli.flags import read_flags
from harness import Client, Server, ints, scale, wait_until
from harness.needs import triton_command

BASE = ["--model-repository", "models"]


def complaint(capsys, *flags, env=None):
    with pytest.raises(SystemExit) as caught:
        read_flags([*BASE, *flags], env or {})
    assert caught.value.code == 2
    return capsys.readouterr().err


def test_every_flag_in_tritons_help_is_known(capsys):
    text = subprocess.run([*triton_command(), "--help"], capture_output=True, text=True).stderr
    flags = set(re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)) - {"--help"}
    assert len(flags) > 80

    for flag in flags:
        try:
            read_flags([*BASE, f"{flag}=1"], {})
        except SystemExit:  # 1 is not a value of every flag
            assert "unknown argument" not in capsys.readouterr().err, flag


@pytest.mark.parametrize(
    "flags",
    [["--exit-on-error=false", "--http-port=81"], ["--exit-on-error", "0", "--http-port", "81"]],
)
def test_both_spellings(flags):
    settings, warnings = read_flags([*BASE, *flags], {})

    assert (settings.exit_on_error, settings.http_port, warnings) == (False, 81, [])


def test_a_flag_for_a_feature_that_we_lack_warns_by_name():
    _, (warning,) = read_flags([*BASE, "--rate-limit", "execution_count"], {})

    assert (warning.severity, warning.code) == ("warning", "flag_ignored")
    assert "--rate-limit" in warning.message


def test_our_own_flags_come_from_the_environment_unless_they_are_given():
    env = {"CLEARSPAN_STALL_SECS": "2.5", "CLEARSPAN_CAPTURE": "all", "CLEARSPAN_HTTP_PORT": "81"}

    settings, _ = read_flags([*BASE, "--capture", "failures"], env)

    assert (settings.stall_secs, settings.capture, settings.http_port) == (2.5, "failures", 8000)


def test_a_mistake_is_named(capsys):
    assert "did you mean --strict-readiness?" in complaint(capsys, "--strict-readyness=0")
    assert "0 to 65535" in complaint(capsys, "--http-port", "80000")
    assert "explicit" in complaint(capsys, "--load-model", "chat")
    assert "CLEARSPAN_STALL_SECS" in complaint(capsys, env={"CLEARSPAN_STALL_SECS": "soon"})


def test_flags_that_change_what_is_served(tmp_path):
    model = scale("scale", 2)
    model.write(tmp_path / "repository")
    config = (tmp_path / "repository/scale/config.pbtxt").read_text()
    model.files = {"configs/large.pbtxt": config.replace('"2"', '"100"')}
    flags = ["--id", "blue", "--model-config-name", "large", "--log-file", "own.log"]
    flags += ["--metrics-config", "summary_latencies=true"]

    with Server(tmp_path, [model], flags) as server, Client(server, "http") as client:
        assert client.infer("scale", {"IN": ints([1])}).lists() == {"OUT": [100]}
        assert client.raw.get_server_metadata()["name"] == "blue"
        assert server.metric("nv_inference_request_summary_us_count", model="scale") == 1
        assert wait_until(lambda: "model_ready" in (tmp_path / "own.log").read_text(), "it logs")
    assert server.log() == ""


def test_a_port_that_is_taken_stops_the_second_server(tmp_path):
    with Server(tmp_path / "first", []) as first:
        second = Server(tmp_path / "second", [], ["--grpc-port", str(first.ports["grpc"])])
        second.reap(60)

    assert second.process.returncode == 1 and "--grpc-port" in second.log()

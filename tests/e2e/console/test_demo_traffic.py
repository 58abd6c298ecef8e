"""The demo's background traffic, and the causes that it leaves for the console to show."""

import json
import socket
import sys
from contextlib import ExitStack, suppress

import httpx
import pytest

from harness import TIMEOUT, wait_until
from harness.demo import ANY_PORTS, running_demo
from harness.launch import HOST

# A diagnosis compares times, which other tests' load would change.
pytestmark = pytest.mark.serial


def check_causes(demo):
    deploy = demo.wait_for_cause("search", "deploy")
    heavy = demo.wait_for_cause("spell_checker", "client")

    assert (deploy["model"], deploy["context"]["version"]) == ("ranker", "2")
    assert heavy["context"]["client"] == "archive-import"
    assert {"web", "mobile"} <= set(heavy["context"]["waiting_clients"])


def is_healthy(demo, model):
    return demo.debug("diagnosis", model=model)["verdict"] == "healthy"


def count(demo, model):
    return demo.debug("diagnosis", model=model)["requests"]["count"]


def demo_with(assignments):
    """The command line of a demo whose long intervals have been shortened."""
    imports = "from clearspan import cli; from clearspan.demo import deploys, traffic"
    return [sys.executable, "-c", f"{imports}; {assignments}; cli.main()"]


def test_each_service_gets_its_diagnosis_and_again_on_the_same_folder(tmp_path):
    for _ in range(2):
        with running_demo(tmp_path) as demo:
            check_causes(demo)
            for model in ("sentiment", "embedder"):
                wait_until(lambda m=model: is_healthy(demo, m), f"`{model}` is judged healthy")
            assert len(demo.debug("stats", model="embedder", by="batch_size")["groups"]) > 2
            wait_until(lambda: "narrator" in json.dumps(demo.debug("running")), "a stream runs")
            searches = count(demo, "search")
            wait_until(lambda n=searches: count(demo, "search") > n + 10, "the traffic goes on")
            check_causes(demo)

        assert demo.process.returncode == 0
        assert (tmp_path / "demo-output").read_text().strip() == demo.output.strip()
        assert "internal_error" not in (tmp_path / ".clearspan/demo.log").read_text()


def test_a_demo_that_is_left_running_deploys_again_and_has_more_faults(tmp_path):
    hurried = "deploys._REPEAT_SECS = 8; deploys._ROLLED_BACK_SECS = 6; traffic._FAULT_EVERY = 5"
    with running_demo(tmp_path, "--deploy-after=0", command=demo_with(hurried)) as demo:
        first_ns = demo.wait_for_cause("search", "deploy")["since_ns"]
        wait_until(
            lambda: any(
                cause["kind"] == "deploy" and cause["since_ns"] > first_ns
                for cause in demo.causes("search")
            ),
            "a later deploy is blamed",
        )
        for code in ("byte_size_mismatch", "model_error", "future_failed"):
            wait_until(lambda c=code: len(demo.debug("traces", code=c)["traces"]) > 1, code)


def test_it_takes_a_free_port_if_the_consoles_is_taken(tmp_path):
    ports = [flag for flag in ANY_PORTS if not flag.startswith("--ui-port")]
    with ExitStack() as stack:
        with suppress(OSError):  # It serves as well if something else has the port already.
            stack.enter_context(socket.create_server((HOST, 8003)))
        demo = stack.enter_context(running_demo(tmp_path, "--deploy-after=0", ports=ports))

        assert httpx.URL(demo.console.link).port != 8003
        health = httpx.get(f"{demo.console.base}/health", timeout=TIMEOUT, trust_env=False)
        assert health.status_code == 200

"""`clearspan why` and `diff` after deploys, restarts and warnings, on real servers."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from textwrap import dedent, indent

import numpy as np
import pytest

from e2e.cli.shelf import run, run_json, send
from harness import Server, ensemble, inp, out, python_model, step, wait_until
from harness.redis_process import RedisProcess
from harness.remotes import model_spans, remote
from harness.repository import Model

TENSORS = inp("X", "FP32", [-1]) + out("Y", "FP32", [-1])
EXPLICIT = ["--model-control-mode", "explicit", "--load-model", "*"]
SOURCE = """\
import os
import time

import support

class TritonPythonModel:
    def initialize(self, args):
{setup}

    def execute(self, requests):
        (request,) = requests
        x = support.array(request, "X")
{work}
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)])]
"""
SEARCH = ensemble(
    "search",
    TENSORS,
    step("tokenize", {"X": "X"}, {"Y": "tokens"}),
    step("rank", {"X": "tokens"}, {"Y": "Y"}),
)
# The times are far apart, so that a busy machine cannot blur them.
QUICK, SLOW = "time.sleep(0.005)", "time.sleep(0.2)"


def source(work, setup="pass"):
    parts = {"work": work, "setup": setup}
    return SOURCE.format(**{k: indent(dedent(v).strip(), " " * 8) for k, v in parts.items()})


def model(name, work, setup="pass", config=TENSORS):
    return python_model(name, config, source(work, setup))


def deploy(server, name, version, work):
    code = model(name, work).files["1/model.py"]
    Model(name, "echo.py", None, (version,), {f"{version}/model.py": code}).write(server.repository)
    server.http.post(f"/v2/repository/models/{name}/load").raise_for_status()


def ask(server, name, count=1, length=8, clients=1):
    with ThreadPoolExecutor(clients) as pool:
        inputs = {"X": np.ones(length, np.float32)}
        return list(pool.map(lambda _: send(server, name, inputs), range(count)))


def why(server, id):
    return " ".join(run(server, "why", id).split())


def test_a_slow_version_is_named_through_later_deploys_until_it_is_fixed(tmp_path):
    with Server(tmp_path, [model("tokenize", QUICK), model("rank", QUICK), SEARCH], EXPLICIT) as s:
        before = ask(s, "search", 30)
        deploy(s, "rank", 2, SLOW)
        after = ask(s, "search", 12, length=9)
        queued = ask(s, "search", 6, clients=6)
        deploy(s, "tokenize", 2, QUICK)
        later = ask(s, "search", 6)
        deploy(s, "rank", 3, QUICK)
        fixed = ask(s, "search", 12)

        for id in (after[0], after[-1], max(queued, key=lambda i: duration(s, i)), later[-1]):
            page = why(s, id)
            assert re.search(r"slow: .* since `rank` version 2 replaced version 1", page), page
            assert "`count`" not in page and "`tokenize` version" not in page
        assert "first difference: at `rank`, version: 1 in A, 2 in B" in run(
            s, "diff", before[-1], after[-1]
        )
        assert run_json(s, "why", min(fixed, key=lambda id: duration(s, id)))["verdict"] == "ok"


def duration(server, id):
    return server.trace(id)["duration_ns"]


def test_new_code_in_a_called_model_is_named(tmp_path):
    call = """
        inputs = [pb_utils.Tensor("X", x)]
        fields = {"model_name": "rank", "requested_output_names": ["Y"], "inputs": inputs}
        pb_utils.InferenceRequest(**fields).exec()
    """
    with Server(tmp_path, [model("outer", call), model("rank", QUICK)], EXPLICIT) as server:
        ask(server, "outer", 20)
        deploy(server, "rank", 1, SLOW)

        assert "since the code or config of `rank`" in why(server, ask(server, "outer", 8)[-1])


@pytest.mark.parametrize("shares_traces", [False, True])
def test_a_deploy_on_a_remote_server_is_named(tmp_path, shares_traces):
    with RedisProcess(tmp_path) if shares_traces else nullcontext() as redis:
        flags = ["--redis-url", redis.url] if redis else []
        with (
            Server(tmp_path / "node", [model("rank", QUICK)], EXPLICIT + flags) as node,
            Server(tmp_path / "gateway", [remote("rank", [node])], flags) as gateway,
        ):
            wait_until(lambda: gateway.model_ready("rank"), "the gateway has found the node")
            ask(gateway, "rank", 20)
            deploy(node, "rank", 2, SLOW)
            id = ask(gateway, "rank", 8)[-1]
            parts = 1 + shares_traces
            wait_until(lambda: len(model_spans(gateway.trace(id))) == parts, "it is stored")

            verdict, page = run_json(gateway, "why", id), why(gateway, id)

    assert "`rank` version 2 replaced version 1 on the server behind `rank`" in page
    part = verdict["bottleneck"]
    assert part["stage"] == ("execute" if shares_traces else "remote_call")
    assert 5e6 <= part["usual_ns"] <= verdict["usual"]["median_ns"]


def test_the_history_remembers_a_version_whose_traces_are_gone(tmp_path):
    with Server(tmp_path, [model("rank", QUICK)], EXPLICIT) as server:
        ask(server, "rank", 30)
    for file in (tmp_path / ".clearspan").glob("traces.sqlite*"):
        file.unlink()
    with Server(tmp_path, [model("rank", SLOW)], EXPLICIT) as server:
        page = why(server, ask(server, "rank", 8)[-1])

    assert re.search(r"slow: .* since the code or config of `rank`.* in the history", page), page


@pytest.mark.parametrize("in_ensemble", [False, True])
def test_a_wait_for_a_restart_is_not_called_a_lack_of_instances(tmp_path, in_ensemble):
    setup = "while os.path.exists('crashed'): time.sleep(0.01)"
    work = "if len(x) == 1: open('crashed', 'w').close(); os._exit(1)"
    name = "search" if in_ensemble else "rank"
    models = [model("tokenize", "pass"), model("rank", work, setup), SEARCH]
    with Server(tmp_path, models) as server, ThreadPoolExecutor(1) as pool:
        ask(server, name, 10)
        ask(server, name, length=1)
        waiting = pool.submit(ask, server, name)
        server.wait_queued("rank", 1)
        time.sleep(1)
        (running,) = (
            t for t in server.debug("traces", status="running")["traces"] if t["kind"] == "http"
        )
        pages = [why(server, running["span_id"])]
        (tmp_path / "crashed").unlink()
        pages.append(why(server, *waiting.result()))

    for page in pages:
        assert "waiting while an instance of `rank` restarted" in page
        assert "count" not in page


def test_a_slow_first_call_is_put_down_to_first_use(tmp_path):
    lazy = "if not self.is_warm: time.sleep(1); self.is_warm = True"
    with Server(tmp_path, [model("rank", lazy, "self.is_warm = False")]) as server:
        page = why(server, ask(server, "rank", 10)[0])

    assert re.search(r"slow: .* first use of instance rank_0.* `model_warmup`", page), page


@pytest.mark.parametrize("length", [5, 8], ids=["of an odd size", "of the usual size"])
def test_a_standing_warning_does_not_hide_slowness(tmp_path, length):
    work = "time.sleep(1 if os.path.exists('slow') else 0.003)"
    wrong_shape = inp("X", "FP32", [-1]) + out("Y", "FP32", [3])
    with Server(tmp_path, [model("ocr", work, config=wrong_shape)]) as server:
        ask(server, "ocr", 20)
        (tmp_path / "slow").touch()
        page = why(server, *ask(server, "ocr", length=length))

    assert re.search(r"warning\[shape_mismatch\].* slow: .* went on executing `ocr`", page), page

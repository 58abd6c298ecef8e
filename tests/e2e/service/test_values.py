"""A deploy that changes what a model's tensors hold shows in `why --model` and the console."""

import json

import httpx
import numpy as np
import pytest

from harness import Client, Server, ensemble, step
from harness.console import console_of

from .pipelines import EXPLICIT, VECTORS, chain, deploy, model

SCALED = "xs = [x / 255 for x in xs]"
MODELS = [
    model("prepare", SCALED),
    model("classify", "xs = [np.tanh(50 * x[:32] + 1) for x in xs]"),
    chain("photos", "prepare", "classify"),
]


def send_photos(server, count, seed):
    rng = np.random.default_rng(seed)
    with Client(server, "grpc") as client:
        for _ in range(count):
            client.infer("photos", {"X": np.float32(rng.integers(16, 256, 3000))})


def diagnosis(server, name="photos"):
    return json.loads(server.cli("why", "--model", name, "--json").stdout)


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path, MODELS, EXPLICIT) as server:
        send_photos(server, 30, seed=0)
        yield server


def test_a_lost_scale_is_shown_with_its_deploy_and_a_harmless_deploy_is_not(server):
    deploy(server, model("prepare", f"{SCALED}  # This is the same."), version=2)
    send_photos(server, 30, seed=1)
    before = diagnosis(server)
    assert before["value_jumps"] == []
    highs = {(v["model"], v["side"]): round(v["high"]) for v in before["values"]}
    assert (highs["prepare", "input"], highs["prepare", "output"]) == (255, 1)

    deploy(server, model("prepare", "pass"), version=3)
    send_photos(server, 160, seed=2)

    (jump,) = diagnosis(server, "classify")["value_jumps"]
    assert (jump["model"], jump["side"], jump["deploy"]["version"]) == ("prepare", "output", "3")
    sentence = "output `Y` of `prepare` went from [0.0627, 1] (mean 0.5"
    text = " ".join(server.cli("why", "--model", "photos").stdout.split())
    assert sentence in text
    assert "warning[constant_output]: output `Y` of model `classify`" in text
    assert "looks healthy" not in text
    with console_of(server) as console, httpx.Client(trust_env=False) as browser:
        url = console.signed("/models/photos?part=diagnosis")
        page = browser.get(url, follow_redirects=True, timeout=60).text
    assert "constant_output" in page
    assert "Values that jumped at a deploy" in page
    assert "to [16, 255] (mean 13" in page


def test_a_step_that_an_ensemble_drops_shows_in_the_next_steps_input(server):
    rewired = ensemble("photos", VECTORS, step("classify", {"X": "X"}, {"Y": "Y"}))
    deploy(server, rewired)
    send_photos(server, 30, seed=1)

    (jump,) = diagnosis(server)["value_jumps"]
    assert (jump["model"], jump["side"], jump["deploy"]["model"]) == ("classify", "input", "photos")


def test_no_range_is_kept_under_redact(tmp_path):
    with Server(
        tmp_path,
        [model("classify", "xs = [x[:2] * 0 for x in xs]"), chain("photos", "classify")],
        ["--redact"],
    ) as server:
        send_photos(server, 160, seed=0)

        (finding,) = server.findings("constant_output")
        assert "255" not in finding["message"] + finding["hint"]
        assert "input_ranges" not in finding["context"]
        assert diagnosis(server)["values"] == []

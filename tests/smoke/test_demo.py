"""`clearspan demo`, as a newcomer meets it."""

import json
import shlex

import httpx
import pytest

from clearspan.demo.server_settings import MODELS
from clearspan.repository.gpus import Gpus
from clearspan.repository.loading.placement import placements
from clearspan.repository.model_source import ReadOptions
from clearspan.repository.reader import read_model
from harness import TIMEOUT
from harness.demo import ANY_PORTS, run, running_demo
from harness.launch import CLEARSPAN

SIGHTS = {
    1: ["no false alarm", "a task died of KeyError at translator/1/model.py:"],
    2: ["summarizer raised KeyError: 'max_words'"],
    3: ["a response, then FINAL: one reply", "an error, then FINAL: one error"],
    4: [
        '"Ana: hola"',
        "near match is word_counts",
        "word_counter made 0 bytes; mood_scorer needs 16",
    ],
    5: ["voice's AUDIO: flagged at response"],
    6: ["its step ranker takes", "in version 2"],
}
# The commands that are suggested, in order, and something that each must print.
ANSWERS = [
    ("stats", "voice"),
    ("trace", "subtitler"),
    ("why", "GLOSSARY[word]"),
    ("why", "runaway_growth"),
    ("why", "models/ranker/2/model.py:"),
    ("replay", "byte_size_mismatch"),
]


def check_suggestions(output, directory, answers):
    lines = output.rpartition("Try")[2].splitlines()[1:]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("  ")]
    for command, (verb, expected) in zip(filter(None, commands), answers, strict=True):
        result = run(command, directory)
        assert (command[1], result.returncode) == (verb, 0), result.stdout + result.stderr
        assert expected in result.stdout


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("a newcomer's folder")


@pytest.fixture(scope="module")
def tour(directory):
    result = run([CLEARSPAN, "demo", "--once", *ANY_PORTS], directory)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    return result.stdout


@pytest.mark.parametrize("fault", SIGHTS)
def test_the_tour_shows_each_founding_fault(tour, fault):
    (chapter,) = [text for text in tour.split("\n\n") if text.startswith(f"{fault}. ")]
    for sight in SIGHTS[fault]:
        assert sight in chapter


def test_its_models_stay_on_the_cpu_of_a_machine_with_gpus():
    """With an instance on each GPU, the tour's requests would not meet in one worker."""
    configs = list(MODELS.parent.glob("*/*/config.pbtxt"))
    sources = [read_model(config.parent, ReadOptions(gpus=Gpus(4))) for config in configs]
    places = [place for source in sources for place in placements(source.config)]
    assert {place.device_kind for place in places} == {"CPU"}


def test_one_diagnosis_is_printed_and_all_fits_80_columns(tour):
    assert "error[byte_size_mismatch]" in tour
    assert max(map(len, tour.rpartition("Try")[0].splitlines())) <= 80


@pytest.mark.usefixtures("tour")
def test_only_the_intended_faults_are_logged(directory):
    log = [
        json.loads(line) for line in (directory / ".clearspan/demo.log").read_text().splitlines()
    ]
    assert {event["event"] for event in log if event["level"] != "info"} == {
        *("future_failed", "load_failed", "step_unavailable", "model_unavailable", "model_error"),
        *("ensemble_wiring", "byte_size_mismatch", "runaway_growth", "response_too_large"),
    }


def test_the_suggested_commands_work_once_it_has_stopped(tour, directory):
    check_suggestions(tour, directory, ANSWERS[:-1])


def test_once_starts_no_console(tour, directory):
    assert "token=" not in tour
    assert "console" not in (directory / ".clearspan/demo.log").read_text()


def test_it_keeps_serving_the_suggested_commands_and_the_console_until_interrupted(tmp_path):
    with running_demo(tmp_path, "--deploy-after=0") as demo:
        check_suggestions(demo.output.partition("Still serving")[0], tmp_path, ANSWERS)
        (failed, *_) = demo.debug("traces", code="byte_size_mismatch")["traces"]
        url = demo.console.signed(f"/traces/{failed['span_id']}")
        page = httpx.get(url, timeout=TIMEOUT, trust_env=False)

    assert demo.output.split()[-1] == demo.console.link
    assert (page.status_code, failed["span_id"][:8] in page.text) == (200, True)
    assert demo.process.returncode == 0

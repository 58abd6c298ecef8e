"""`clearspan ps`."""

import json

from e2e.cli.shelf import (
    TALKER,
    WAITER,
    ask_waiter,
    embed,
    place_of,
    run,
    run_json,
    speak,
    watching,
)
from harness import wait_until


def test_an_idle_server_says_so(server):
    wait_until(lambda: not server.debug("running")["requests"], "earlier requests have ended")

    assert run(server, "ps") == "Nothing is running.\n"


def test_it_shows_the_line_being_run_and_who_is_queued(server, gate, background):
    background(ask_waiter, server, **gate.parameters)
    gate.wait_for("entered")
    background(ask_waiter, server)
    server.wait_queued("waiter", 1)

    _, first, place, second = (line.split() for line in run(server, "ps").splitlines())

    assert first[3:5] == ["waiter", "executing"]
    assert place == ["at", f"repository/{place_of(WAITER, 'the gate of waiter')}"]
    assert second[3:5] == ["waiter", "queued"]
    assert "and 1 newer request" in run(server, "ps", "-n", "1")


def test_a_silent_stream_shows_its_responses_and_open_futures(server, gate, background):
    def is_silent():
        steps = [step for r in server.debug("running")["requests"] for step in r["steps"]]
        return [(step["model"], step["responses"]) for step in steps] == [("talker", 5)]

    background(speak, server, 5, **gate.parameters)
    wait_until(is_silent, "only the talker is left")

    (request,) = run_json(server, "ps")["requests"]

    (step,) = request["steps"]
    assert (request["model"], step["state"]) == ("speech", "executing")
    assert step["open_futures"] == 2, "its task and its sender"
    assert 0 < step["silent_ns"] < step["age_ns"]
    places = (place_of(TALKER, text) for text in ("the gate of talker", "while gate"))
    assert step["where"].endswith(tuple(places))


def test_watch_gives_each_models_rates_and_latency(server, tmp_path):
    def rates():
        return {rate["model"]: rate for rate in json.loads(lines()[-1])["rates"]}

    def both_are_counted():
        embed(server, "what a great day")
        embed(server, "fail")
        return (now := rates())["embed"]["failures_per_s"] and now["encoder"]["mean_ns"] and now

    with watching(server, tmp_path / "out", "ps", "--watch", "--json") as lines:
        wait_until(lines, "it has started")
        seen = wait_until(both_are_counted, "there are rates")

    assert seen["embed"]["requests_per_s"] > seen["embed"]["failures_per_s"]
    assert seen["encoder"]["mean_ns"] >= 12e6
    assert seen["batcher"]["requests_per_s"] == 0


def test_watch_in_a_pipe_prints_one_frame_after_another(server, tmp_path):
    with watching(server, tmp_path / "out", "ps", "--watch") as lines:
        wait_until(lambda: sum("REQ/S" in line for line in lines()) >= 2, "there are two frames")

        assert "\x1b" not in "".join(lines())

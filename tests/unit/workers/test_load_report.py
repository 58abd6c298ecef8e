"""A long load logs its progress now and then, and a short one logs nothing."""

import os

import pytest

from clearspan.workers import load_report
from clearspan.workers.load_report import LoadReport, LoadSample, sample_load
from clearspan_engines.protocol.events import LOAD_STAGE, Event
from clearspan_engines.protocol.frames import Initialize, Noted, Ready
from harness.fake_process import FakeProcess

MIB = 1 << 20


def lines(sample_at, until_secs):
    report = LoadReport()
    fields = (report.observe(sample_at(t), "initializing", t) for t in range(2, until_secs + 1, 2))
    return list(filter(None, fields))


def test_lines_come_every_ten_seconds_at_first_and_then_less_often():
    assert lines(lambda _: LoadSample(), 8) == []
    times = [line["elapsed_secs"] for line in lines(lambda _: LoadSample(), 130)]
    assert times == [10, 20, 30, 40, 50, 60, 90, 120]


def test_what_is_written_counts_as_downloaded_only_during_a_download():
    def sample_at(t):
        cpu_secs, is_downloading = max(0, 2 * (t - 20)), t < 14
        return LoadSample(cpu_secs, 3 * MIB, t * MIB, 5 * MIB, is_downloading, is_compiling=t > 20)

    first, second, third = lines(sample_at, 30)

    assert first == {
        "elapsed_secs": 10,
        "stage": "downloading",
        "downloaded_mib": 10,
        "read_mib": 3,
        "memory_mib": 5,
        "cpu_cores": 0,
    }
    assert (second["stage"], second["downloaded_mib"]) == ("initializing", 14)
    assert (third["stage"], third["downloaded_mib"], third["cpu_cores"]) == ("compiling", 14, 2)


def test_a_download_is_known_by_its_open_file(tmp_path):
    with (tmp_path / "weights.incomplete").open("wb"):
        assert sample_load([os.getpid()]).is_downloading
    after = sample_load([os.getpid()])

    assert not after.is_downloading and after.memory_bytes > MIB


@pytest.mark.parametrize("restarts", [False, True])
def test_a_slow_start_is_logged_with_the_engines_stage_until_it_ends(
    gateway, monkeypatch, restarts
):
    send = FakeProcess.send

    def initialize_slowly(process, sent):
        if not isinstance(sent[0], Initialize):
            return send(process, sent)
        stage = Noted((), Event(0, LOAD_STAGE, {"stage": "loading weights"}))
        gateway.loop.call_later(15, process._say_soon, stage)
        return gateway.loop.call_later(25, process._say_soon, Ready(False))

    monkeypatch.setattr(load_report, "sample_load", lambda _: LoadSample())
    running = gateway.load("m") if restarts else []
    monkeypatch.setattr(FakeProcess, "send", initialize_slowly)

    running[0].kill() if restarts else gateway.load("m")
    gateway.loop.advance(100)

    logged = [(f["model"], f["stage"]) for event, f in gateway.logged if event == "model_loading"]
    assert logged == [("m", "initializing"), ("m", "loading weights")]

"""An idle worker's watchdog dozes, and wakes for whatever needs watching."""

import faulthandler
from types import SimpleNamespace

import pytest

from clearspan_engines.embedded.memory_link import MemoryLink
from clearspan_engines.protocol.frames import Ask
from clearspan_engines.protocol.queries import CountFutures
from clearspan_engines.worker import freeze_timer
from clearspan_engines.worker.detectors.stalls import StallDetector
from clearspan_engines.worker.watchdog import Watchdog
from harness.fake_worker import FakeClock, FakeWorker

STALL_SECS = 5


class Rig:
    """A watchdog on a fake clock. It notes its ticks, its freeze timers and the frames flushed."""

    def __init__(self, monkeypatch):
        self.clock = FakeClock(monkeypatch)
        self.worker = worker = FakeWorker(stall_secs=STALL_SECS)
        self.ticks, self.timers, self.flushed = [], [], []
        self.link = MemoryLink(self.flushed.extend)
        self.link.memory.begun = worker.link.memory.begun
        monkeypatch.setattr(
            faulthandler, "dump_traceback_later", lambda secs, **_: self.timers.append(secs)
        )
        monkeypatch.setattr(freeze_timer, "_limits_secs", {})
        parts = worker.state, worker.reporter, worker.stacks
        detectors = [SimpleNamespace(tick=self.ticks.append), StallDetector(*parts)]
        self.watchdog = Watchdog(
            self.link, *parts, worker.failures, worker.ledger, worker.sampler, detectors, 99
        )

    def ticks_in(self, secs):
        before = len(self.ticks)
        for _ in range(int(secs * 8)):
            self.worker.run_deferred()
            self.clock.advance(1 / 8)
            self.watchdog.tick_if_due()
        return len(self.ticks) - before


@pytest.fixture
def dozing(monkeypatch):
    rig = Rig(monkeypatch)
    rig.ticks_in(3)
    return rig


def test_an_idle_worker_ticks_three_times_a_minute_and_its_freeze_timer_outlasts_the_gaps(dozing):
    assert dozing.ticks_in(60) == 3
    assert dozing.timers[-1] > 20 + STALL_SECS


def test_a_worker_whose_model_has_a_thread_of_its_own_dozes_more_lightly(monkeypatch):
    rig = Rig(monkeypatch)
    rig.worker.ledger.open("thread", "refresh", None)
    rig.ticks_in(3)
    assert rig.ticks_in(60) == 30


def test_a_batch_shortens_the_freeze_timer_before_the_model_can_take_the_gil(dozing):
    seen = []
    dozing.worker.execute(1, engine=lambda _: seen.append(dozing.timers[-1]))
    assert seen == [STALL_SECS + 0.5]


def test_instances_in_one_process_share_the_timer_of_the_one_that_ticks_soonest(dozing):
    busy = freeze_timer.FreezeTimer(99, STALL_SECS)
    busy.expect_tick(0.25)
    assert dozing.ticks_in(20) == 1
    assert dozing.timers[-1] == STALL_SECS + 0.5
    busy.stop()
    assert dozing.timers[-1] > 20 + STALL_SECS


def test_a_request_that_stalls_after_an_idle_spell_is_reported_on_time(dozing):
    (call,) = dozing.worker.execute(1)
    assert dozing.ticks_in(STALL_SECS) == 4 * STALL_SECS
    assert not dozing.worker.reported()
    dozing.ticks_in(0.5)
    assert [finding.code for finding in dozing.worker.reported()] == ["stall"]

    dozing.worker.send(call, final=True)
    dozing.ticks_in(3)
    assert dozing.ticks_in(10) == 0


def test_steady_traffic_of_quick_batches_keeps_it_awake(dozing):
    for id in range(1, 20):
        dozing.worker.send(*dozing.worker.execute(id), final=True)
        assert dozing.ticks_in(1) == 4


def test_a_frame_that_background_code_queues_leaves_within_a_tick(dozing):
    dozing.link.post(frame := Ask(0, CountFutures()))
    dozing.ticks_in(0.25)
    assert dozing.flushed == [frame]


def test_a_load_keeps_it_awake(monkeypatch):
    rig = Rig(monkeypatch)
    rig.worker.state.loading = True
    assert rig.ticks_in(4) == 16


def test_it_stays_awake_until_the_shared_memory_is_given_back(monkeypatch):
    rig, has_more = Rig(monkeypatch), [True] * 4
    rig.link.memory.trim = lambda: bool(has_more) and has_more.pop()
    rig.ticks_in(13)
    assert not has_more
    assert rig.ticks_in(5) == 0

"""When the sampler looks, what it counts, and when the gateway gets the profile.

The test's own thread plays the model, which is this file, and the clocks are fake.
"""

import threading
from pathlib import Path
from random import Random

import pytest

from clearspan_engines.protocol import frames
from clearspan_engines.worker.sampling import sampler
from clearspan_engines.worker.sampling.sampler import NEVER
from harness.fake_worker import FakeWorker

MS = 10**6


class FakeClocks:
    """Gives every thread the same clocks, which move only when a test says so."""

    def __init__(self):
        self.cpu = self.runnable = self.others = self.switches = self.own_cpu = self.sample_cost = 0

    def cpu_ns(self, thread):
        return self.cpu + 1

    def runnable_ns(self, thread):
        return self.runnable

    def process_cpu_ns(self):
        return self.cpu + self.others

    def own_cpu_ns(self):
        self.own_cpu += self.sample_cost
        return self.own_cpu

    def voluntary_context_switches(self):
        return self.switches

    def allow_preemption(self):
        pass

    def forget(self, thread):
        pass


class Rig:
    """A worker whose sampler is polled, on another thread, while the model lets time pass."""

    def __init__(self, clock, **limits):
        self.clock, self.clocks, self.polls = clock, FakeClocks(), 0
        self.worker = FakeWorker(directory=str(Path(__file__).parent), clocks=self.clocks, **limits)
        self.sampler = self.worker.sampler
        self.sampler.enable()
        self.worker.run_deferred()

    def spend(self, ms, *, cpu=0, runnable=0, others=0):
        """Let time pass. Each clock moves by its given share of that time."""
        end_ns = self.clock.now_ns + ms * MS
        while self.clock.now_ns < end_ns:
            step_ns = max(0, min(end_ns, self.sampler.due_ns) - self.clock.now_ns)
            self.clock.now_ns += step_ns
            self.clocks.cpu += int(cpu * step_ns)
            self.clocks.runnable += int(runnable * step_ns)
            self.clocks.others += int(others * step_ns)
            if self.clock.now_ns >= self.sampler.due_ns:
                self.polls += 1
                self.clocks.switches += 1
                watchdog = threading.Thread(target=self.sampler.run_if_due)
                watchdog.start()
                watchdog.join()

    def call(self, ms, *ids, **shares):
        """Run a batch that takes this long, and answer it."""

        def execute(calls):
            self.spend(ms, **shares)
            for call in calls:
                self.worker.send(call, final=True)

        self.worker.execute(*(ids or (1,)), engine=execute)

    def profiles(self):
        assert not self.worker.reported()
        return self.worker.sent(frames.Profiled)

    def total(self, key):
        return sum(s.get(key, 0) for s in self.profiles()[-1].event.attributes["stacks"])


@pytest.fixture(autouse=True)
def seeded_jitter(monkeypatch):
    monkeypatch.setattr(sampler, "Random", lambda: Random(0))


@pytest.fixture
def rig(clock):
    return Rig(clock)


def test_a_quick_call_has_no_profile(rig):
    rig.call(19)

    assert not rig.profiles()


def test_an_idle_worker_does_not_poll_the_sampler(rig):
    assert rig.sampler.due_ns == NEVER
    rig.call(100)
    rig.spend(100)

    assert (rig.sampler.due_ns, rig.sampler.needs_waking) == (NEVER, True)


def test_quick_batches_wake_the_sampler_once_and_it_then_polls(rig):
    for id in range(1, 201):
        rig.call(1, id)

    assert rig.worker.reporter.deferred.qsize() == 1
    assert rig.polls <= 200 / 15


def test_a_slow_call_among_quick_ones_is_not_charged_with_their_cpu_time(rig):
    for id in range(1, 51):
        rig.call(1, id, cpu=1)
    rig.call(200, 51)

    assert rig.profiles()[-1].calls == (51,)
    assert rig.total("cpu_ns") < 0.1 * rig.total("wall_ns")


def test_the_flag_at_0_asks_for_nothing(clock):
    rig = Rig(clock, profile_after_ms=0)
    rig.call(500)

    assert (rig.polls, rig.profiles(), rig.worker.reporter.deferred.qsize()) == (0, [], 0)


def test_a_batchs_profile_is_sent_once_and_before_its_responses(rig):
    rig.call(200, 1, 2)
    (profile,) = rig.profiles()
    sent = rig.worker.link.frames

    assert profile.calls == (1, 2) and profile.event.shared
    assert 150 * MS < profile.event.attributes["wall_ns"] <= 190 * MS
    assert sent.index(profile) < sent.index(rig.worker.sent(frames.Response)[0])


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ({}, (0, 0, 0)),
        ({"cpu": 1}, (1, 0, 0)),
        ({"cpu": 0.25, "runnable": 0.75}, (0.25, 0.75, 0)),
        ({"others": 4}, (0, 0, 1)),
    ],
    ids=["blocked", "computing", "starved", "a library's threads compute"],
)
def test_the_clocks_tell_computing_from_waiting(rig, shares, expected):
    rig.call(400, **shares)
    parts = [
        rig.total(key) / rig.total("wall_ns") for key in ("cpu_ns", "runnable_ns", "other_cpu_ns")
    ]

    assert parts == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("switches", "cpu_ms", "is_inferred"),
    [(60, 300, True), (1, 300, False), (60, 1, False)],
    ids=["the GIL was held", "the sampler had no core", "this thread did not hold it"],
)
def test_a_late_sample_is_inferred_only_if_the_thread_held_the_gil(
    rig, switches, cpu_ms, is_inferred
):
    def execute(calls):
        rig.clock.advance(0.3)
        rig.clocks.cpu += cpu_ms * MS
        rig.clocks.switches += switches - 1
        rig.spend(1)
        rig.worker.send(calls[0], final=True)

    rig.worker.execute(1, engine=execute)

    assert rig.total("wall_ns") == 290 * MS
    assert rig.total("inferred_ns") == (290 * MS if is_inferred else 0)


def test_a_long_call_is_sampled_ever_more_rarely_and_sent_a_few_times(rig):
    rig.call(120_000)

    assert rig.polls < 120 * 6
    assert 2 < len(rig.profiles()) < 20
    assert rig.total("wall_ns") > 119_000 * MS


def test_samples_that_cost_more_are_taken_less_often(rig):
    rig.clocks.sample_cost = 2 * MS
    rig.call(2000)

    assert rig.profiles()[-1].event.attributes["samples"] * 2 < 0.02 * 2000


def test_a_cancelled_call_gets_its_profile_at_once_and_it_then_stops_growing(rig):
    def execute(calls):
        rig.spend(200)
        rig.worker.executor.cancel(1)
        assert len(rig.profiles()) == 1
        rig.spend(2000)
        for call in calls:
            rig.worker.send(call, final=True)

    rig.worker.execute(1, 2, engine=execute)
    wall_ns = {id: p.event.attributes["wall_ns"] for p in rig.profiles() for id in p.calls}

    assert wall_ns[1] < 250 * MS and wall_ns[2] > 2000 * MS


def test_a_rescheduled_call_has_one_profile_over_all_its_batches(rig):
    def iterate(calls):
        rig.spend(100)
        calls[0].rescheduled = True

    rig.worker.execute(1, engine=iterate)
    rig.spend(1000)
    rig.call(100, 1)

    assert len(rig.profiles()) == 1
    assert 110 * MS < rig.total("wall_ns") <= 180 * MS


def test_a_call_that_runs_none_of_the_models_code_has_no_profile(rig):
    (call,) = rig.worker.execute(1)
    rig.spend(500)
    rig.worker.send(call, final=True)

    assert not rig.profiles()


def test_sampling_resumes_after_an_error_which_is_reported_once(rig):
    rig.clocks.process_cpu_ns = lambda: 1 // 0
    rig.call(3500, 1)
    del rig.clocks.process_cpu_ns
    rig.spend(1000)
    rig.call(200, 2)

    assert len(rig.worker.reported()) == 1
    assert [profile.calls for profile in rig.worker.sent(frames.Profiled)] == [(2,)]

"""What a scrape reads from workers, also from those that are stuck or have children."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import pytest

from clearspan.frontends import worker_readings
from clearspan.frontends.worker_readings import WorkerReadings
from clearspan_engines.protocol import frames, queries

MB = 1 << 20
NO_PID = 2**30  # Linux gives no process an id this high.
# The parent fills 100 MB, which its three forks share. Each fork then fills 30 MB of its own.
FORKS = """
import os, sys
shared = b"x" * (100 << 20)
for _ in range(3):
    if os.fork() == 0:
        own = b"y" * (30 << 20)
        break
os.write(1, b".")
sys.stdin.read()
"""


class AskedWorker:
    """Answers with one gauge, whose value counts the questions, whenever `is_free` is set."""

    def __init__(self, pid=NO_PID, has_metrics=True):
        self.process = SimpleNamespace(pid=pid)
        self.has_metrics, self.asked = has_metrics, 0
        self.is_free = asyncio.Event()
        self.is_free.set()

    async def ask(self, query, timeout_secs):
        if not isinstance(query, queries.CollectMetrics):
            return frames.Answer(1, {})
        self.asked += 1
        await self.is_free.wait()
        series = queries.EngineSeries({}, [("", "", self.asked)])
        families = [queries.EngineFamily("g", "gauge", "", [series])] if self.has_metrics else []
        return frames.Answer(1, msgspec.msgpack.decode(msgspec.msgpack.encode(families)))


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """Wait for a reading of memory however busy the machine is."""
    monkeypatch.setattr(worker_readings, "_ASK_SECS", 60)


async def scrape(readings, *workers):
    await readings.refresh(list(workers))
    return [family.series[0].samples[0][2] for family in readings.engine_families(list(workers))]


def test_a_stuck_worker_keeps_its_last_values_and_is_asked_only_once(monkeypatch):
    monkeypatch.setattr(worker_readings, "_ENGINE_PATIENCE_SECS", 0.01)

    async def run():
        readings, stuck, healthy = WorkerReadings(), AskedWorker(), AskedWorker()
        assert await scrape(readings, stuck, healthy) == [1, 1]
        stuck.is_free.clear()
        assert await scrape(readings, stuck, healthy) == [1, 2]
        assert await scrape(readings, stuck, healthy) == [1, 3]
        assert stuck.asked == 2

        stuck.is_free.set()
        await asyncio.sleep(0)
        stuck.is_free.clear()
        assert await scrape(readings, stuck, healthy) == [2, 4]  # The late answer was kept.
        assert await scrape(readings, healthy) == [5]

    asyncio.run(run())


def test_an_engine_without_metrics_is_not_asked_again():
    readings, worker = WorkerReadings(), AskedWorker(has_metrics=False)

    async def run():
        return [await scrape(readings, worker) for _ in range(3)]

    assert asyncio.run(run()) == [[], [], []]
    assert worker.asked == 1


def test_memory_includes_children_and_counts_shared_pages_once():
    command, pipe = [sys.executable, "-S", "-c", FORKS], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as process:
        assert process.stdout.read(4) == b"...."
        readings, worker = WorkerReadings(), AskedWorker(process.pid)
        alone = readings.resident_bytes(worker)
        asyncio.run(readings.refresh([worker]))

        assert 100 * MB < alone < 130 * MB
        assert 85 * MB < readings.resident_bytes(worker) - alone < 110 * MB

"""A real front-end process that is frozen, seen from a scheduler whose checks run quickly."""

import asyncio
import os
import signal
from types import SimpleNamespace

import pytest

from clearspan.core import LocalCore
from clearspan.frontends.shared_memory import SharedMemoryRegions
from clearspan.repository.registry import Registry
from clearspan.server.frontend_processes import pings
from clearspan.server.frontend_processes.pool import FrontendPool, FrontendStartError
from clearspan.server.frontend_processes.setup import FrontendSetup
from clearspan.settings import Settings
from clearspan.tracing.recorder import Recorder
from harness import TIMEOUT

LOG = SimpleNamespace(write=lambda *_, **__: None)


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr(pings, "_CHECK_SECS", 0.001)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, TIMEOUT))


def test_a_front_end_that_freezes_before_it_is_ready_is_killed():
    async def start_frozen():
        settings, recorder = Settings(frontends=1), Recorder(LOG, lambda record: None)
        registry, regions = Registry([]), SharedMemoryRegions(is_allowed=False)
        pool = FrontendPool(settings, LocalCore(registry, recorder), recorder, registry, regions)
        pool.start()
        while not pool.pids():
            await asyncio.sleep(0)
        os.kill(pool.pids()[0], signal.SIGSTOP)
        await pool.configure(FrontendSetup(settings, {}, {}, "token"))

    with pytest.raises(FrontendStartError, match="did not respond"):
        run(start_frozen())

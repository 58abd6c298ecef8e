"""Real services with nothing wrong get no cause. The pauses are part of the traffic's shape."""

import math
import random
import time

import pytest

from .pipelines import EXPLICIT, TENANTS, chain, deploy, send, sleeper

# A neighbour that took a core halfway through would be a real cause.
pytestmark = pytest.mark.serial

MODELS = [
    sleeper("tokenize", 0.002),
    sleeper("rank", 0.008),
    chain("search", "tokenize", "rank"),
    sleeper("bursty", 0.005),
    sleeper("mixed", "0.002 + x.size / 50_000", instances=2),
    sleeper("cyclic", 0.008),
    sleeper("rare", "0.3 if self.calls == 1 else 0.005"),
    sleeper("batched", 0.01, "max_batch_size: 8\ndynamic_batching {}\n"),
]
FLAGS = [*EXPLICIT, *TENANTS]


def verdict(server, name):
    diagnosis = server.debug("diagnosis", model=name)
    assert diagnosis["causes"] == diagnosis["ended"] == []
    return diagnosis["verdict"]


def test_steady_traffic_and_a_harmless_deploy(server):
    send(server, "search", 120, shape=lambda n: [4 + n % 30])
    assert verdict(server, "search") == "healthy"

    deploy(server, sleeper("rank", "0.008 + 0"), version=2)
    send(server, "search", 120, shape=lambda n: [4 + n % 30])

    assert verdict(server, "search") == "healthy"
    page = server.cli("why", "--model", "search").stdout
    assert page.startswith("search looks healthy")
    assert page.partition("whole window\n")[2].split()[:2] == ["rank", "execute"]


def test_bursts(server):
    for burst in range(10):
        time.sleep(0.3)
        send(server, "bursty", 24, at_once=12, client=lambda n, burst=burst: "ab"[burst % 2])

    assert verdict(server, "bursty") == "healthy"


def test_mixed_sizes(server):
    rng = random.Random(0)
    lengths = [rng.choice((8, 8, 8, 100, 100, 2000)) for _ in range(300)]

    send(
        server, "mixed", 300, at_once=2, shape=lambda n: [lengths[n]], client=lambda n: "abc"[n % 3]
    )

    assert verdict(server, "mixed") == "healthy"


def test_a_daily_cycle(server):
    """Two days pass in a few seconds, and the last ends at its busiest."""
    for hour in range(-48, 1):
        level = (1 + math.cos(hour * math.tau / 24)) / 2
        time.sleep(0.06)
        send(server, "cyclic", 1 + round(8 * level), at_once=1 + round(2 * level))

    assert verdict(server, "cyclic") == "healthy"


def test_few_requests(server):
    assert verdict(server, "rare") == "too_few"

    send(server, "rare", 6)

    assert verdict(server, "rare") == "too_few"


def test_batches_that_form(server):
    send(server, "batched", 800, at_once=8, shape=lambda n: [1, 8])

    assert verdict(server, "batched") == "healthy"

"""Which series of sizes raise an alarm, and which must not."""

import itertools
import math
import random

import pytest

from clearspan_engines.checks.growth import SizeSeries
from clearspan_engines.worker.detectors.memory_growth import MemorySeries

MIB = 1 << 20


def flagged_at(sizes):
    """The number of the response that raises the alarm, counted from 1."""
    series = SizeSeries()
    alarms = [number for number, size in enumerate(sizes, 1) if series.add(size)]
    assert len(alarms) <= 1
    return alarms[0] if alarms else None


@pytest.mark.parametrize(
    ("size_of", "by"),
    [
        (lambda n: 2**n, 6),
        (lambda n: 4 * (2 ** (n + 1) - 1), 6),
        (lambda n: 10**n, 6),
        (lambda n: math.factorial(n + 1), 6),
        (lambda n: 2 ** (n // 2), 11),
        (lambda n: int(200 * 1.2**n), 10),
        (lambda n: n * n, 10),
        (lambda n: 5000 + 2**n, 14),
        (lambda n: 8 if n < 50 else 2 ** (n - 47), 56),
    ],
)
def test_a_runaway_is_flagged_once_and_early(size_of, by):
    assert flagged_at(map(size_of, range(70))) <= by


@pytest.mark.parametrize(
    "sizes",
    [
        [0] * 100,
        range(0, 4000, 4),
        [1, 2, 4, 8, 16, *[16] * 50],
        [1 << (length - 1).bit_length() for length in range(1, 5000)],
        [size for _ in range(20) for size in (1, 3, 9, 27)],
    ],
    ids=["empty", "linear", "chunks ramp up", "padded to powers of two", "sawtooth"],
)
def test_growth_that_is_meant_is_not(sizes):
    assert flagged_at(sizes) is None


def test_chance_raises_no_alarm_in_cumulative_text_or_in_chunks_of_any_size():
    rng = random.Random(0)
    for _ in range(200):
        assert not flagged_at(itertools.accumulate(rng.randint(0, 12) for _ in range(300)))
        assert not flagged_at(rng.randint(1, 50_000) for _ in range(300))


def test_a_runaway_that_has_stopped_is_not_still_growing():
    series = SizeSeries()
    for size in [2**n for n in range(8)]:
        series.add(size)
    assert series.still_growing

    for _ in range(3):
        series.add(128)
    assert not series.still_growing


def leak_found_at(size_of, requests):
    series = MemorySeries()
    return next((n for n in range(requests) if series.add(1, lambda n=n: size_of(n))), None)


@pytest.mark.parametrize(("each", "by"), [(8 * MIB, 80), (MIB, 250), (4096, 70_000)])
def test_a_leak_is_found_sooner_the_faster_it_is(each, by):
    assert leak_found_at(lambda n: 50 * MIB + n * each, by)


@pytest.mark.parametrize(
    "size_of",
    [
        lambda n: 2000 * MIB * (n > 20),
        lambda n: 6 * MIB * min(n, 32),
        lambda n: 300 * MIB * (n % 50) // 50 * (n < 60),
        lambda n: int(500 * MIB * (1 - math.exp(-n / 15))),
    ],
    ids=["weights load late", "a cache fills", "it is freed", "an allocator settles"],
)
def test_memory_that_levels_off_is_no_leak(size_of):
    assert leak_found_at(size_of, 5000) is None

"""A gateway that is the limit gets the advice that fits the process which is busy."""

import random

import pytest

from clearspan.storage.history.loop_load import BusiestLoop
from harness.simulated_service import SimulatedHistory, Stage, arrivals, simulate


def causes(loop):
    rng = random.Random(0)
    records = simulate(rng, arrivals(rng, 0, 20, 100), Stage("rank", lambda *_: 0.0005))
    return SimulatedHistory(records, loop=loop).diagnose("rank")["causes"]


@pytest.mark.parametrize(
    ("process", "advice"),
    [("", "--frontends 2"), ("frontend", "raise --frontends"), ("scheduler", "add replicas")],
)
def test_the_advice_depends_on_the_busy_process(process, advice):
    (cause,) = causes(BusiestLoop(97, process))

    assert cause["context"]["process"] == (process or "gateway")
    assert advice in cause["hint"]


def test_a_gateway_with_time_to_spare_is_not_blamed():
    assert causes(BusiestLoop(60, "frontend")) == []

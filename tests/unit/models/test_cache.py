"""Which calls the response cache answers."""

import pytest

from clearspan.models.cache import LocalCache
from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from clearspan_engines.findings.catalogue.tensors import NAN_OUTPUT
from clearspan_engines.protocol.frames import Response
from harness import NUMBERS, ensemble, step
from harness.fake_process import tensors
from harness.memory_gateway import FakeAccount


def echo(running):
    running.finish(OUT=running.inputs["IN"])


@pytest.fixture
def model(gateway):
    """An echo, whose cache has room for two entries."""
    model = gateway.script("m", on_start=echo)
    model.cache = LocalCache(1500)
    return model


def large_input():
    """Make an input that is hashed off the loop, so that its look-up takes a turn."""
    (tensor,) = tensors(IN=0)
    tensor.shape, tensor.data = (1 << 20,), bytes(4 << 20)
    return [tensor]


def test_a_repeat_is_answered_without_the_model_whatever_its_id(gateway, model):
    first = gateway.send("m", 4, id="first")
    model.on_start = None
    second = gateway.send("m", 4, id="second")

    assert (first.step.cache, second.step.cache, second.results) == ("miss", "hit", [4])
    assert (model.statistics.cache_hits, model.statistics.cache_misses) == (1, 1)


@pytest.mark.parametrize("change", [{"inputs": 5}, {"parameters": {"p": 1}}, {"outputs": ("OUT",)}])
def test_anything_else_that_the_model_can_see_is_part_of_the_key(gateway, model, change):
    gateway.send("m", 4)

    assert gateway.send("m", **{"inputs": 4} | change).step.cache == "miss"


@pytest.mark.parametrize(
    "response",
    [
        Response(0, None, MODEL_ERROR("it broke", "")),
        Response(0, tensors(OUT=1), warnings=[NAN_OUTPUT("it holds NaN", "", model="m")]),
    ],
)
def test_an_error_or_a_flagged_answer_is_not_cached(gateway, model, response):
    model.on_start = lambda running: running.respond(response)

    assert [gateway.send("m", 4).step.cache for _ in range(2)] == ["miss", "miss"]


def test_the_least_recently_used_entry_makes_room(gateway, model):
    outcomes = [gateway.send("m", value).step.cache for value in (1, 2, 1, 3, 1, 2)]

    assert outcomes == ["miss", "miss", "hit", "miss", "hit", "miss"]


def test_reloading_a_step_ends_the_hits_of_its_ensemble(gateway, model):
    wrapper = ensemble("wrapper", NUMBERS, step("m", {"IN": "IN"}, {"OUT": "OUT"}))
    gateway.assemble(wrapper).cache = LocalCache(1 << 20)
    assert [gateway.send("wrapper", 1).step.cache for _ in range(2)] == ["miss", "hit"]

    gateway.script("m", on_start=lambda running: running.finish(OUT=99))

    assert gateway.send("wrapper", 1).results == [99]


def test_a_call_that_is_cancelled_during_its_look_up_never_starts(gateway, model):
    model.on_start = None
    caller = gateway.submit("m", large_input())
    assert caller.step.cache == "pending"

    caller.cancel()

    assert (model.running, model.open_calls, caller.responses) == ([], 0, [])


@pytest.mark.parametrize(("others", "outcome"), [((), "hit"), ((2, 3), "miss")])
def test_a_hit_waits_out_backpressure_and_is_then_looked_up_again(gateway, model, others, outcome):
    gateway.send("m", 1)
    held = gateway.send("m", 1, account=(account := FakeAccount(is_blocked=True)))
    for value in others:
        gateway.send("m", value)
    assert held.responses == []

    account.unblock()
    gateway.loop.run_ready()

    assert (held.results, held.step.cache) == ([1], outcome)

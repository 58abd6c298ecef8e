"""The verdict on two simulated sides: noise is never a difference, and a change always is."""

import itertools

import numpy as np
import pytest

from clearspan.replay.differences import Tolerance
from clearspan.replay.traffic import CapturedRequest
from clearspan.storage.captures import Answers, Capture, CapturedCall
from clearspan.verify.judging import judge
from clearspan.verify.outcomes import Outcome, replay_options
from clearspan.verify.traits import shared_traits
from clearspan_engines.protocol.frames import SEQUENCE_END, SEQUENCE_START, Options
from clearspan_engines.protocol.tensors import Tensor, datatype_of, to_array, to_bytes


def tensor(name, value):
    array = np.atleast_1d(value)
    datatype = datatype_of(array.dtype)
    return Tensor(name, datatype, array.shape, to_bytes(array, datatype))


def request(value, client="", **options):
    call = CapturedCall(
        "m", "1", "", False, [tensor("IN", value)], (), Options(**options), Answers(), 0
    )
    return CapturedRequest(call, Capture(f"id-{value}", call, streaming=False, client=client))


def side(model):
    """Run `model(x)`, which returns OUT, a dict of outputs, or an Outcome."""

    def answer(request):
        result = model(to_array(request.call.inputs[0]).item(0))
        if isinstance(result, Outcome):
            return result
        outputs = result if isinstance(result, dict) else {"OUT": result}
        return Outcome([[tensor(name, value) for name, value in outputs.items()]])

    return lambda cases: [[answer(each) for each in case] for case in cases]


def judged(baseline, candidate, count=20, **options):
    cases = [(request(n),) for n in range(count)]
    return judge(cases, side(baseline), side(candidate), Tolerance(), **options)


def differing(judgement):
    return [to_array(each.request.call.inputs[0]).item() for each in judgement.differing]


FAILURE = Outcome([], "it broke", "execute_raised")
NOISES = {
    "scalar": lambda rng, x: x + rng.normal(),
    "vector": lambda rng, x: x + rng.normal(size=8),
    "heavy_tail": lambda rng, x: x + rng.standard_cauchy(),
    "coin": lambda rng, x: int(rng.integers(2)),
    "text": lambda rng, x: rng.choice(["yes", "no", "maybe"]),
    "length": lambda rng, x: np.ones(rng.integers(1, 4)),
    "errors": lambda rng, x: FAILURE if rng.random() < 0.3 else x,
}


@pytest.mark.parametrize("count", [1, 3, 25])
@pytest.mark.parametrize("noise", NOISES)
def test_a_random_model_agrees_with_itself(noise, count):
    rng = np.random.default_rng(count)

    def model(x):
        return NOISES[noise](rng, x)

    assert [judged(model, model, count).different for _ in range(4)] == [0] * 4


@pytest.mark.parametrize("chunk", [1, 4])
def test_a_clock_and_a_counter_are_no_difference(chunk):
    ticks = itertools.count()

    def stamping():
        calls = itertools.count()
        return lambda x: {"TIME": next(ticks) // 7, "CALLS": next(calls)}

    assert judged(stamping(), stamping(), chunk=chunk).different == 0


def test_noise_in_one_output_does_not_hide_a_change_in_another():
    rng = np.random.default_rng(0)
    judgement = judged(
        lambda x: {"ID": rng.random(), "OUT": x},
        lambda x: {"ID": rng.random(), "OUT": x + (x == 5)},
    )

    assert differing(judgement) == [5] and [*judgement.differing[0].differences] == ["OUT"]


def test_noise_in_some_requests_does_not_hide_a_change_in_others():
    rng = np.random.default_rng(0)
    judgement = judged(
        lambda x: rng.normal() if x % 2 else 1.0, lambda x: rng.normal() if x % 2 else 1.001
    )

    assert differing(judgement) == [*range(0, 20, 2)]


def test_noisy_values_do_not_excuse_another_shape_or_an_error():
    rng = np.random.default_rng(0)
    changes = {3: np.ones(2), 4: FAILURE}

    assert differing(judged(lambda x: rng.normal(), lambda x: changes.get(x, rng.normal()))) == [
        3,
        4,
    ]


def test_a_fault_that_comes_only_sometimes_is_a_difference():
    calls = itertools.count()
    judgement = judged(lambda x: x, lambda x: -1 if next(calls) == 9 else x)

    assert differing(judgement) == [4] and judgement.differing[0].is_intermittent


def test_slight_noise_does_not_excuse_a_gross_fault_that_comes_only_sometimes():
    rng, calls = np.random.default_rng(0), itertools.count()

    def slightly_noisy(x):
        return x + rng.normal(0, 1e-6)

    judgement = judged(slightly_noisy, lambda x: -1.0 if next(calls) == 9 else slightly_noisy(x))

    assert differing(judgement) == [4]


def test_a_plain_change_costs_one_round():
    calls = itertools.count()
    judgement = judged(lambda x: x, lambda x: next(calls) + 100)

    assert (judgement.different, next(calls)) == (20, 40)


@pytest.mark.parametrize(
    ("code", "different"), [("", 0), ("execute_raised", 0), ("no_response", 1)]
)
def test_two_errors_differ_only_by_their_codes(code, different):
    other = Outcome([], "in other words", code)

    assert judged(lambda x: FAILURE, lambda x: other, 1).different == different


def test_a_sequence_gets_one_new_id_and_is_ended():
    case = request(1, sequence_id="chat", flags=SEQUENCE_START), request(2, sequence_id="chat")

    first, last = replay_options(case)

    assert first.sequence_id == last.sequence_id != "chat" and isinstance(last.sequence_id, str)
    assert (first.flags, last.flags, case[1].call.options.flags) == (
        SEQUENCE_START,
        SEQUENCE_END,
        0,
    )
    assert replay_options(case) == [first, last]


@pytest.mark.parametrize(
    ("odd", "summary"),
    [
        (lambda n: request(f"caf\xe9 {n}"), "`IN` is not all ASCII"),
        (
            lambda n: request(f"a longer text, number {n}"),
            "the longest text in `IN` is 23 B or more",
        ),
        (lambda n: request(f"text {n}", client="mobile"), "the client is `mobile`"),
        (lambda n: request(f"text {n}", parameters={"k": 3}), "parameter `k` is `3`"),
    ],
)
def test_what_the_differing_requests_share(odd, summary):
    cases = [(odd(n),) for n in range(5)] + [(request(f"text {n}"),) for n in range(5, 40)]
    odd_ones = {to_array(case[0].call.inputs[0]).item() for case in cases[:5]}

    judgement = judge(cases, side(lambda x: 0), side(lambda x: int(x in odd_ones)), Tolerance())

    assert shared_traits(judgement.requests)[0]["summary"] == summary


def test_requests_that_differ_at_random_share_nothing():
    for seed in range(5):
        chosen = set(np.random.default_rng(seed).choice(60, 12))
        judgement = judged(lambda x: 0, lambda x, chosen=chosen: int(x in chosen), 60)

        assert judgement.different and shared_traits(judgement.requests) == []

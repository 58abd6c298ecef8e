"""Ranges describe a tensor's usual values, and reveal no single call's."""

import numpy as np
import pytest

from clearspan_engines.protocol.tensors import DTYPES, narrow_to_bf16
from clearspan_engines.worker import value_watcher
from clearspan_engines.worker.value_measures import measure, value_range
from harness.sampled_worker import SampledWorker

pytestmark = pytest.mark.usefixtures("clock")


def ranges_of(inputs, **limits):
    worker = SampledWorker(**limits)
    for array in inputs:
        worker.call({"X": array}, {"Y": array * 2})
    return worker.ranges()


def random_inputs(count, size=1000):
    return list(np.random.default_rng(0).random((count, size)))


def test_ten_calls_give_the_ranges_of_inputs_and_outputs():
    given, made = ranges_of(random_inputs(10))

    assert (given.side, given.tensor, made.side, made.tensor) == ("input", "X", "output", "Y")
    assert (given.calls, given.non_finite_share) == (10, 0)
    assert [given.low, given.high, given.mean] == pytest.approx([0, 1, 0.5], abs=0.02)
    assert [made.low, made.high, made.mean] == pytest.approx([0, 2, 1], abs=0.04)


def test_calls_before_and_after_a_pause_are_not_mixed(clock):
    worker = SampledWorker()
    for number, array in enumerate(random_inputs(60)):
        clock.advance(0.01 if number not in (30, 59) else 60)
        worker.call({"X": array * (1 if number < 30 else 255)}, {"Y": np.int32([1])})

    assert [(each.calls, round(each.high)) for each in worker.ranges()] == [
        (10, 1),
        (20, 1),
        (29, 255),
    ]


def test_nothing_is_sent_that_would_describe_one_client():
    assert ranges_of(random_inputs(9)) == []
    assert ranges_of(random_inputs(3) * 100) == []
    assert ranges_of(random_inputs(100, size=4)) == []
    assert ranges_of(random_inputs(100), redact=True) == []


def test_an_input_that_repeats_beside_one_that_differs_gets_no_range():
    worker, (photo,) = SampledWorker(), random_inputs(1)
    for number in range(50):
        worker.call({"photo": photo, "id": np.int64([number])}, {"Y": np.int64([number])})

    assert worker.ranges() == []


def test_what_is_made_from_one_repeated_input_gets_no_range():
    worker, (photo,) = SampledWorker(), random_inputs(1)
    for number in range(50):
        worker.call({"photo": photo, "id": np.int64([number])}, {"resized": photo[::2]})

    assert worker.ranges() == []


def test_an_output_that_repeats_gets_a_range_only_if_it_is_blank():
    worker, (photo, *prompts) = SampledWorker(), random_inputs(11)
    for prompt in prompts:
        worker.call({"photo": photo, "prompt": prompt}, {"features": photo + 1, "dead": 0 * photo})

    assert [each.tensor for each in worker.ranges()] == ["prompt", "dead"]


def test_an_extreme_value_does_not_show():
    inputs = random_inputs(10)
    usual = ranges_of(inputs)[0]
    inputs[3][0], inputs[4][0] = 123_456_789, -123_456_789

    with_outliers = ranges_of(inputs)[0]

    for name in ("low", "high", "mean", "spread"):
        assert getattr(with_outliers, name) == pytest.approx(getattr(usual, name), abs=0.01)


@pytest.mark.parametrize("datatype", sorted(DTYPES.keys() - {"BOOL", "BYTES"}))
def test_any_bits_of_any_type_give_finite_figures(datatype):
    rng = np.random.default_rng(0)
    arrays = [np.frombuffer(rng.bytes(8 * 512), DTYPES[datatype]) for _ in range(20)]

    with np.errstate(all="raise"):
        found = value_range("output", "Y", [measure(array, datatype) for array in arrays])

    assert np.isfinite([found.low, found.high, found.mean, found.spread]).all()
    assert found.low <= found.mean <= found.high


def test_non_finite_values_are_counted_and_left_out_of_the_range():
    values = np.float32([np.nan, np.inf, 1, 3] * 8)

    assert measure(values, "FP32") == measure(narrow_to_bf16(values), "BF16") == (1, 3, 2, 0.5)
    assert measure(np.full(16, np.inf), "FP64").non_finite_share == 1


@pytest.mark.parametrize("side", [128, 224, 256, 384, 512])
def test_a_large_image_is_measured_in_all_its_channels(side):
    image = np.tile(np.float32([0, 1, 2]), (side, side, 1))

    assert measure(image, "FP32")[:3] == pytest.approx((0, 2, 1), abs=0.01)


def test_after_the_first_calls_sampling_takes_a_small_share_of_the_time(clock, monkeypatch):
    sampled = []

    def slow_digest(_):
        clock.advance(0.0001)
        sampled.append(None)
        return len(sampled)

    monkeypatch.setattr(value_watcher, "_digest", slow_digest)
    worker = SampledWorker()
    for _ in range(256 + 2000):
        clock.advance(0.001)
        worker.call({"X": np.zeros(1)}, {"Y": np.int32([1])})

    assert len(sampled) - 256 == pytest.approx(2 / (400 * 0.0001), abs=2)

"""The padding batcher groups like sizes, bounds the waste, and starves nobody."""

import math
import random
from unittest.mock import Mock

import pytest
from tritonclient.grpc import model_config_pb2

from clearspan.batching.padding import PaddingBatcher
from clearspan.batching.padding_cost import PaddingCost
from clearspan.tracing.records import PaddingFact
from clearspan_engines.protocol.signature import Signature, TensorSpec


def batcher_of(max_rows=4, **settings):
    inputs = {"IN": TensorSpec("IN", "INT8", (-1, -1))}
    signature = Signature("m", "1", inputs, {}, max_rows, pad_values={"IN": b"\0"})
    return PaddingBatcher(signature, model_config_pb2.ModelDynamicBatching(**settings))


@pytest.fixture
def batches(new_call):
    """Queues requests of these widths, and returns the widths in each batch that then leaves."""

    def run(batcher, widths, now_ns=0):
        for width in widths:
            options = width[1] if isinstance(width, tuple) else {}
            batcher.add(new_call(0, width=width[0] if options else width, **options), 0)
        taken = iter(lambda: batcher.take(0, now_ns), None)
        return [[call.inputs[0].shape[1] for call in dispatch.calls] for dispatch in taken]

    return run


def test_like_lengths_go_together_and_the_oldest_goes_first(batches):
    widths = [90, 5, 100, 7, 6, 80, 95, 4]
    assert batches(batcher_of(), widths) == [[90, 100, 80, 95], [5, 7, 6, 4]]


def test_a_batch_says_what_its_padding_adds(new_call):
    batcher = batcher_of()
    batcher.add(new_call(0, rows=2, width=3), 0)
    batcher.add(new_call(0, width=10), 0)
    assert batcher.take(0, 0).padding == PaddingFact({"IN": (10,)}, 16, 14)


def test_one_long_request_does_not_blow_up_the_short_ones(batches):
    assert batches(batcher_of(8), [3, 100_000, 4, 5, 6, 7]) == [[3, 4, 5, 6, 7], [100_000]]


def test_an_empty_dimension_cannot_hide_a_huge_one(new_call):
    batcher = batcher_of()
    for shape in ((1, 0, 2**40), (1, 5, 5)):
        call = new_call(0)
        call.input_facts = (("IN", "INT8", shape, 0),)
        batcher.add(call, 0)
    dispatch = batcher.take(0, 0)
    assert (len(dispatch.calls), dispatch.reason) == (1, "padding_limit")


def test_equal_empty_tensors_need_no_padding_and_share_a_batch(new_call):
    batcher = batcher_of(32)
    batcher._cost.free_elements = 0
    for _ in range(32):
        call = new_call(0)
        call.input_facts = (("IN", "INT8", (1, 0, 384), 0),)
        batcher.add(call, 0)
    dispatch = batcher.take(0, 0)
    assert (len(dispatch.calls), dispatch.reason, dispatch.padding.added) == (32, "full", 0)


def test_under_preserve_ordering_nobody_overtakes(batches):
    batcher = batcher_of(preserve_ordering=True)
    assert batches(batcher, [90, 5, 100, 7, 6, 80]) == [[90, 5, 100, 7], [6, 80]]


def test_a_better_match_does_not_overtake_a_more_urgent_request(batches):
    batcher = batcher_of(2, priority_levels=2, default_priority_level=2)
    urgent = {"priority": 1}
    assert batches(batcher, [10, 11, (10, urgent), (99, urgent)]) == [[10, 99], [10, 11]]


def test_a_preferred_size_takes_the_best_matches_and_the_rest_wait_for_the_delay(batches):
    batcher = batcher_of(8, preferred_batch_size=[2], max_queue_delay_microseconds=5)
    assert batches(batcher, [10, 50, 11]) == [[10, 11]]
    assert batcher.next_deadline_ns(0) == 5000
    assert batches(batcher, [], now_ns=5000) == [[50]]


def test_a_long_request_does_not_make_a_preferred_batch_behind_it_wait(batches):
    batcher = batcher_of(16, preferred_batch_size=[8], max_queue_delay_microseconds=10**6)
    batcher._cost.free_elements = 0
    assert batches(batcher, [100] + [10] * 8) == [[100], [10] * 8]


def test_a_busy_instance_does_not_have_the_queue_searched_at_every_arrival(new_call):
    batcher = batcher_of(2)
    batcher._cost.free_elements = 0
    batcher._choose = choose = Mock(wraps=batcher._choose)
    for width in (3, 100_000, 100_000, 100_000, 100_000):
        batcher.add(new_call(0, width=width), 0)
        assert batcher.take(0, 0, ahead=True) is None
    assert choose.call_count == 1
    assert batcher.take(0, 0).reason == "padding_limit"
    assert batcher.take(0, 0, ahead=True).reason == "full"


def test_a_request_that_was_passed_over_still_times_out(new_call):
    batcher = batcher_of(2, default_queue_policy={"default_timeout_microseconds": 7})
    calls = [new_call(0, width=width) for width in (5, 500, 6)]
    for call in calls:
        batcher.add(call, 0)
    assert batcher.take(0, 0).calls == [calls[0], calls[2]]
    assert [(call, found.code) for call, found in batcher.expire(7000)] == [
        (calls[1], "queue_timeout")
    ]


@pytest.mark.parametrize(
    ("element_ns", "expected"), [(100_000, [[10, 11], [200, 190]]), (1, [[10, 200, 11, 190]])]
)
def test_how_far_it_pads_follows_what_padding_costs_the_model(batches, element_ns, expected):
    batcher = batcher_of()
    for elements in range(100, 1700, 100):
        batcher.measure(PaddingFact({}, elements, 0), 10**6 + element_ns * elements)
    assert batches(batcher, [10, 200, 11, 190]) == expected


def test_many_short_requests_are_not_all_padded_to_one_long_one(batches):
    """Padding one short request costs less than a batch, but a second batch can hold them all."""
    batcher = batcher_of(16)
    for elements in range(100, 1700, 100):
        batcher.measure(PaddingFact({}, elements, 0), 10**6 + 10_000 * elements)
    assert batches(batcher, [100] + [10] * 15) == [[100, 10, 10], [10] * 13]


def test_noise_and_a_slow_first_batch_are_not_taken_for_a_cost():
    cost, rng = PaddingCost(), random.Random(0)
    cost.add(10**6, 10**10)
    for _ in range(63):
        cost.add(rng.randint(1, 1000), rng.randint(10**6, 2 * 10**6))
    assert cost.free_elements == math.inf


@pytest.mark.parametrize("seed", range(60))
def test_nobody_starves_and_every_batch_keeps_its_bounds(new_call, seed):
    """Requests arrive faster than they leave, and most of them suit each other."""
    rng = random.Random(seed)
    max_rows, in_order = rng.choice([2, 4, 16]), rng.random() < 0.3
    levels = 0 if in_order else rng.choice([0, 3])
    batcher = batcher_of(
        max_rows,
        preserve_ordering=in_order,
        priority_levels=levels,
        default_priority_level=levels,
        preferred_batch_size=rng.sample(range(1, max_rows + 1), rng.randint(0, 2)),
        max_queue_delay_microseconds=rng.choice([0, 3]),
    )
    element_ns, now_ns, queue = rng.choice([0, 10**5]), 0, []
    for turn in range(400):
        for _ in range(rng.randint(0, max_rows) if turn < 25 else 0):
            width = rng.choice([0, 50_000, rng.randint(1, 999)]) if rng.random() < 0.2 else 10
            priority = rng.randint(1, levels) if levels else 0
            queue.append(new_call(now_ns, rng.choice([1, 1, 2]), width, priority=priority))
            batcher.add(queue[-1], now_ns)
        queue.sort(key=lambda call: call.options.priority)
        if not queue:
            continue
        if (dispatch := batcher.take(0, now_ns)) is None:
            now_ns = batcher.next_deadline_ns(now_ns)
            assert now_ns <= min(call.arrived_ns for call in queue) + 3000
            dispatch = batcher.take(0, now_ns)
        calls, padding = dispatch.calls, dispatch.padding
        assert calls[0] is queue[0]
        assert not in_order or calls == queue[: len(calls)]
        queue = [call for call in queue if call not in calls]
        assert not queue or calls[-1].options.priority <= queue[0].options.priority
        shapes = [call.inputs[0].shape for call in calls]
        rows, sent = sum(call.rows for call in calls), sum(map(math.prod, shapes))
        assert rows <= max_rows
        assert padding.added == rows * max(width for _, width in shapes) - sent
        assert padding.added <= max(2 * sent, 16384)
        batcher.measure(padding, 10**6 + element_ns * (sent + padding.added))
        now_ns += 1000
    assert (queue, batcher.size) == ([], 0)

"""When a gRPC stream is read on, and when it holds too much."""

import pytest

from clearspan.frontends.admission import REQUEST_OVERHEAD_BYTES, Budget, Reservation
from clearspan.frontends.kserve_grpc.stream_flow import StreamFlow
from clearspan.settings import Settings
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.frames import SEQUENCE_END, SEQUENCE_START, Options

MIB = 1 << 20


def flow_with(model_mib=16, **counts):
    """Make a stream that may hold half of `model_mib`, and return it with its budget."""
    settings = Settings(
        max_model_inflight_bytes=model_mib * MIB,
        max_inflight_bytes=1024 * MIB,
        max_stream_buffer_bytes=MIB,
    )
    budget = Budget(settings, {"m"})
    flow = StreamFlow(settings, budget)
    for name, value in counts.items():
        setattr(flow, name, value)
    return flow, budget


def wait_for_slots(flow, budget, size):
    flow.request_bytes += size
    flow.slot_waits.add("m", size)
    budget.slot_waits.add("m", size)


@pytest.mark.parametrize(
    ("counts", "is_full"),
    [
        ({}, False),
        ({"request_bytes": 8 * MIB}, False),
        ({"request_bytes": 8 * MIB + 1}, True),
        ({"request_bytes": 5 * MIB, "unsent_bytes": 4 * MIB}, True),
        ({"request_bytes": 5 * MIB, "unsent_bytes": 4 * MIB, "held_bytes": MIB}, False),
        ({"unsent_bytes": 33 * MIB, "held_bytes": 33 * MIB}, True),
    ],
)
def test_reading_stops_at_half_of_the_budget_or_at_32_mib_of_answers(counts, is_full):
    assert flow_with(**counts)[0].is_full() == is_full


def test_answers_that_wait_their_turn_are_not_the_readers_fault():
    assert flow_with(unsent_bytes=9 * MIB)[0].is_reader_behind()
    assert not flow_with(unsent_bytes=9 * MIB, held_bytes=MIB)[0].is_reader_behind()


def test_a_stream_full_of_slot_waits_is_read_on_until_they_near_their_limit():
    flow, budget = flow_with()
    wait_for_slots(flow, budget, 11 * MIB)
    assert not flow.is_full()

    wait_for_slots(flow, budget, MIB)
    assert flow.is_full()


@pytest.mark.parametrize("counts", [{"unsent_bytes": 9 * MIB}, {"request_bytes": 5 * MIB}])
def test_it_is_not_read_on_while_much_else_can_drain(counts):
    flow, budget = flow_with(**counts)
    wait_for_slots(flow, budget, 9 * MIB)

    assert flow.is_full()


def test_it_is_read_past_the_limit_only_while_it_owes_the_end_that_frees_a_slot():
    flow, budget = flow_with()
    wait_for_slots(flow, budget, 16 * MIB)
    reservation = Reservation(budget, "m")

    flow.sequences.submitted("m", Options(sequence_id=1, flags=SEQUENCE_START), reservation)
    assert not flow.is_full()

    flow.request_bytes += REQUEST_OVERHEAD_BYTES  # A running request means there is no deadlock.
    assert flow.is_full()

    flow.request_bytes -= REQUEST_OVERHEAD_BYTES
    flow.sequences.submitted("m", Options(sequence_id=1, flags=SEQUENCE_END), reservation)
    assert flow.is_full()


@pytest.mark.parametrize(("size", "messages"), [(4 * MIB, 100), (100 * MIB, 8)])
def test_a_backlog_of_four_buffers_or_of_a_few_messages_is_allowed(size, messages):
    flow, _ = flow_with(unsent_bytes=size, unsent_messages=messages)

    flow.check_backlog("m", is_oldest=False)


@pytest.mark.parametrize(("held", "remedy"), [(0, "read faster"), (5 * MIB, "use unary calls")])
def test_a_larger_backlog_is_refused_with_the_remedy_for_its_cause(held, remedy):
    flow, _ = flow_with(unsent_bytes=5 * MIB, unsent_messages=9, held_bytes=held)

    with pytest.raises(Fault) as raised:
        flow.check_backlog("m", is_oldest=False)

    assert raised.value.finding.code == "reader_too_slow"
    assert raised.value.finding.hint.startswith(remedy)


def test_the_oldest_request_may_answer_however_much_is_held_behind_it():
    flow, _ = flow_with(unsent_bytes=50 * MIB, unsent_messages=99, held_bytes=50 * MIB)

    flow.check_backlog("m", is_oldest=True)

from hypothesis import given
from hypothesis import strategies as st

from clearspan.tracing.occurrences import MAX_BURSTS, add_occurrence, remove_occurrence

SECOND_NS = 10**9


@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=300))
def test_every_occurrence_lies_in_a_burst_even_if_the_clock_jumps(times):
    bursts = []
    for at in times:
        add_occurrence(bursts, at * SECOND_NS)

    assert len(bursts) <= MAX_BURSTS
    assert sum(burst.times for burst in bursts) == len(times)
    assert all(any(b.first_ns <= at * SECOND_NS <= b.last_ns for b in bursts) for at in times)


def test_after_a_day_the_last_minutes_are_still_known_closely():
    bursts = []
    for at in range(0, 86_400, 10):
        add_occurrence(bursts, at * SECOND_NS)

    counted = sum(burst.times for burst in bursts if burst.last_ns >= 86_100 * SECOND_NS)
    assert 30 <= counted <= 40


def test_an_occurrence_can_be_taken_back():
    bursts = []
    for at in (0, 1, 50):
        add_occurrence(bursts, at * SECOND_NS)

    remove_occurrence(bursts)
    remove_occurrence(bursts)

    assert [burst.times for burst in bursts] == [1]

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clearspan.analysis.finding_groups import findings_between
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


@pytest.mark.parametrize("age_secs", [0, 600, 3 * 3600, 12 * 3600])
def test_after_a_day_a_short_range_still_has_about_the_right_count(age_secs):
    bursts = []
    for at in range(0, 86_400, 3):
        add_occurrence(bursts, at * SECOND_NS)
    until_ns = (86_400 - age_secs) * SECOND_NS

    (entry,) = findings_between([{"bursts": bursts}], until_ns - 300 * SECOND_NS, until_ns)

    assert entry["count"] == pytest.approx(100, abs=3)
    assert entry["is_estimate"] or not age_secs


def test_an_occurrence_can_be_taken_back():
    bursts = []
    for at in (0, 1, 50):
        add_occurrence(bursts, at * SECOND_NS)

    remove_occurrence(bursts)
    remove_occurrence(bursts)

    assert [burst.times for burst in bursts] == [1]

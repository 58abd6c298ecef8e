"""Counting many calls at a time gives what counting them one by one would."""

from hypothesis import given
from hypothesis import strategies as st

from clearspan.metrics.statistics import Statistics
from clearspan.tracing.records import Step

DURATIONS = st.lists(st.integers(1, 10**12), min_size=5, max_size=5)
# Its five durations, its rows or -1, whether it ran, and whether a reader comes after it.
CALLS = st.lists(st.tuples(DURATIONS, st.integers(-1, 3), st.booleans(), st.booleans()))


@given(CALLS)
def test_totals_do_not_depend_on_when_they_are_read(calls):
    statistics = Statistics()
    for (queue, inputs, infer, outputs, rest), rows, ran, is_read in calls:
        begun, called, finished = 7 + queue, 7 + queue + inputs, 7 + queue + inputs + infer
        step = Step(1, "m", "1", "", 7, (), [], end_ns=finished + rest)
        if ran:
            step.begun_ns, step.called_ns, step.output_ns = begun, called, outputs
            statistics.add_batch(rows, begun, called, finished, finished + outputs)
        if rows < 0:
            statistics.record_failure(step, finished, "OTHER")
        else:
            statistics.record_success(step, finished, rows)
        if is_read:
            statistics.flushed()

    def took(chosen):
        return sum(sum(times) - times[3] for times, *_ in chosen)

    totals, good = statistics.flushed(), [call for call in calls if call[1] >= 0]
    assert (totals.successes, totals.rows) == (len(good), sum(call[1] for call in good))
    assert (totals.success_ns, totals.failure_ns) == (took(good), took(calls) - took(good))
    for index, stage in enumerate(("queue", "compute_input", "compute_infer", "compute_output")):
        assert totals.stage_ns(stage) == sum(times[index] for times, _, ran, _ in good if ran)
    for rows, sums in totals.batches.items():
        own = [times for times, size, ran, _ in calls if ran and size == rows]
        assert sums == [len(own), *(sum(times[index] for times in own) for index in (1, 2, 3))]
    assert totals.executions == sum(ran for _, _, ran, _ in calls)
    assert totals.timings.step.count() == len(calls)

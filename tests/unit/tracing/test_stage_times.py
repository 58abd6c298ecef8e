"""The times in the access log and the `Server-Timing` header."""

from clearspan.tracing.records import Record, Step
from clearspan.tracing.stage_times import server_timing, stage_times

MS = 10**6


def step(start, begun, end, *children, queued=True):
    times = {"begun_ns": begun * MS, "end_ns": end * MS}
    return Step(0, "m", "1", "", start * MS, (), [], queued=queued, children=[*children], **times)


def request(*steps):
    return Record("span", "trace", "http", "route", "m", 0, 1 * MS, [*steps])


def test_an_ensembles_steps_are_summed_and_a_models_own_calls_are_not():
    calls_another = step(6, 8, 18, step(9, 12, 15))
    ensemble = step(2, 0, 18, step(2, 3, 6), calls_another, queued=False)

    assert stage_times(request(ensemble), 21 * MS) == (3, 13, 20)


def test_a_request_that_never_ran_spent_its_time_in_the_queue():
    assert stage_times(request(step(2, 0, 7)), 8 * MS) == (5, 0, 7)


def test_a_refused_request_has_only_a_total():
    assert stage_times(request(), 3 * MS) == (0, 0, 2)


def test_a_running_stream_counts_until_now():
    header = server_timing(request(step(2, 3, 0)), 5 * MS + 500_000)

    assert header == b"queue;dur=1.000, execute;dur=2.500, total;dur=4.500"

"""A load that stays on one line is a stall only if its processes are not at work either."""

from clearspan.workers.activity import Activity
from clearspan.workers.load_progress import LoadProgress
from clearspan_engines.findings.catalogue.workers import STALL
from clearspan_engines.protocol.frames import Reported


def first_stall(*, cpu_share=0.0, bytes_per_sec=0, until=1000):
    """Return the second at which a load with a limit of 10 s stalls, if it works until `until`."""
    progress = LoadProgress(10, now=0)
    for now in range(1, 500):
        worked = min(now, until)
        progress.observe(Activity(cpu_share * worked, bytes_per_sec * worked), now)
        if progress.is_stalled(now):
            return now
    return None


def test_a_load_that_only_waits_stalls_even_if_it_polls_and_logs():
    assert first_stall() == first_stall(cpu_share=0.01, bytes_per_sec=200) == 11


def test_reading_weights_is_progress_for_as_long_as_it_lasts():
    assert first_stall(bytes_per_sec=1 << 20) is None
    assert first_stall(bytes_per_sec=1 << 20, until=200) == 211


def test_computing_gets_ten_times_as_long_since_it_may_be_an_endless_loop():
    assert first_stall(cpu_share=1) == 101
    assert first_stall(cpu_share=1, until=30) == 41


def test_a_report_that_arrives_just_after_the_load_is_judged_by_the_loads_progress(gateway):
    """A load that held the GIL is reported as it lets go, which may be when it ends."""
    (worker,) = gateway.load("m")

    worker.say(Reported((), STALL("it has made no progress", "", model="m")))

    assert gateway.findings == []

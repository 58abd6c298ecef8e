"""How a sample's time is shared among threads, and a thread's CPU time among samples."""

from clearspan_engines.worker.profile import StackFrame
from clearspan_engines.worker.sampling.clocks import ThreadMeter
from clearspan_engines.worker.sampling.stack_reader import ObservedStack, Rank, best_stacks

STACK = (StackFrame("/m/1/model.py", 1, "execute", True),)


def chosen(*ranks, running=()):
    observed = [ObservedStack(STACK, rank, thread) for thread, rank in enumerate(ranks, 1)]
    return [each.thread_id for each in best_stacks(observed, running.__contains__)]


def test_threads_that_compute_come_before_those_that_wait():
    assert chosen(Rank.WAITS, Rank.WAITS, Rank.WAITS, running=(2, 3)) == [2, 3]


def test_a_job_comes_before_the_thread_that_waits_for_it_and_the_jobs_behind_it():
    assert chosen(Rank.WAITS_FOR_OTHERS, Rank.WAITS, Rank.QUEUED) == [2]
    assert chosen(Rank.WAITS_FOR_OTHERS, Rank.QUEUED) == [2]


def test_of_threads_that_all_wait_for_others_the_newest_is_chosen():
    assert chosen(Rank.WAITS_FOR_OTHERS, Rank.WAITS_FOR_OTHERS, Rank.OUTSIDE_MODEL) == [2]


def test_cpu_time_passes_over_the_samples_that_find_a_thread_blocked():
    """The thread computes for a third of the time, and every third sample finds it doing so."""
    meter, shares = ThreadMeter(0), []
    for number in range(1, 7):
        meter.read(30 * number, 10 * number, 0, seems_running=number % 3 == 0)
        shares.append(meter.share(30)[0])
        meter.spend(30)

    assert shares == [0, 0, 30, 0, 0, 30]

"""When a failed load is tried again."""

from clearspan.repository.on_demand.backoff import LoadBackoff

OLD, NEW = ([frozenset({("model.py", size, 0, 0)})] for size in (1, 2))


def pauses(count, **facts):
    backoff = LoadBackoff()
    for _ in range(count):
        backoff.failed("m", OLD, 0, **facts)
        yield backoff.secs_left("m", 0, OLD)


def test_a_pause_ends_with_time_a_change_of_files_or_a_success():
    backoff = LoadBackoff()
    backoff.failed("m", OLD, 100, has_evicted=False)

    assert [backoff.secs_left("m", now, OLD) for now in (100, 104, 111)] == [10, 6, 0]
    assert backoff.secs_left("m", 100, NEW) == backoff.secs_left("other", 100) == 0
    backoff.succeeded("m")
    assert backoff.secs_left("m", 100) == 0


def test_only_a_model_that_evicts_others_in_vain_waits_ever_longer():
    assert list(pauses(3, has_evicted=False)) == [10, 10, 10]
    assert list(pauses(8, has_evicted=True)) == [10, 20, 40, 80, 160, 320, 600, 600]

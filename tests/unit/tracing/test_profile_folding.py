"""A step has one profile, which outlasts folding."""

from clearspan.tracing.folding import add_event, set_profile, shrink
from clearspan.tracing.records import Record, Step
from clearspan_engines.protocol.events import Event


def profile(wall_ns, stacks=1):
    frames = [{"function": "f" * 300}] * stacks
    facts = {
        "wall_ns": wall_ns,
        "frames": frames,
        "stacks": [{"frames": [n]} for n in range(stacks)],
    }
    return Event(0, "profile", facts)


def new_step():
    return Step(0, "m", "1", "", 0, (), [])


def test_the_longest_profile_is_kept_in_whatever_order_they_come():
    step = new_step()
    for wall_ns in (10, 30, 20):
        set_profile(step, profile(wall_ns))

    assert step.events == [profile(30)]


def test_a_profile_survives_a_flood_of_events():
    step = new_step()
    for number in range(2000):
        add_event(step, Event(number, "future", {"state": "failed"}))
        if number == 1000:
            set_profile(step, profile(10))

    assert step.dropped_events and profile(10) in step.events


def test_a_record_that_is_too_large_keeps_the_hottest_stacks_of_its_own_copy():
    shared, steps = profile(10, stacks=48), [new_step() for _ in range(30)]
    for step in steps:
        set_profile(step, shared)
    shrink(Record("", "", "http", "", "m", 0, 0, steps))

    assert [step.events for step in steps] == 30 * [[profile(10, stacks=16)]]
    assert shared == profile(10, stacks=48)

"""The places that calls get in their sequences, and the choice of which sequences to sample."""

from clearspan.storage.capture_sequences import SequenceTracker
from clearspan_engines.protocol.frames import SEQUENCE_END, SEQUENCE_START, Options


def place(tracker, span_id, flags=0, *, id=1, model="m", is_sampled=False):
    options = Options(sequence_id=id, flags=flags)
    return tracker.place(model, "1", options, span_id, is_sampled=is_sampled)


def test_a_sequence_keeps_the_choice_of_its_start_and_counts_its_calls():
    tracker = SequenceTracker()
    start, _ = place(tracker, "a", SEQUENCE_START, is_sampled=True)
    place(tracker, "other", SEQUENCE_START, model="another")

    end, is_sampled = place(tracker, "b", SEQUENCE_END)

    assert is_sampled and (end.key, end.position, end.previous) == (start.key, 1, "a")


def test_a_reused_id_begins_another_sequence():
    tracker = SequenceTracker()
    first, _ = place(tracker, "a", SEQUENCE_START, is_sampled=True)

    second, is_sampled = place(tracker, "b", SEQUENCE_START)

    assert second.key != first.key and second.position == 0 and not is_sampled


def test_an_id_with_no_start_stands_alone():
    tracker = SequenceTracker()

    (first, _), (second, _) = place(tracker, "a"), place(tracker, "b")

    assert first.key != second.key and first.position == second.position == 0


def test_a_call_of_a_forgotten_sequence_does_not_pass_for_a_first_one():
    tracker = SequenceTracker(max_open=2)
    for id in (1, 2, 3):
        place(tracker, "start", SEQUENCE_START, id=id)

    assert place(tracker, "later", id=1)[0] is None

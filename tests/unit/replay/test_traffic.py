"""From stored captures to the cases that `verify` and `tune` send."""

import random
import shutil

import pytest

from clearspan.replay.errors import ReplayError
from clearspan.replay.traffic import fetch_traffic
from clearspan.storage.captures import Answers, Capture, CapturedCall, CaptureStore, SequencePlace
from clearspan_engines.protocol.frames import SEQUENCE_END, SEQUENCE_START, Options
from harness.needs import ROOT


def call(model="m", *, sequence_id=0, flags=0, start_ns=0, version="1", **fields):
    options = Options(sequence_id=sequence_id, flags=flags)
    return CapturedCall(
        model, version, model, False, [], (), options, Answers(), start_ns, **fields
    )


def capture(name, request, *steps, status="ok", **fields):
    return Capture(name, request, False, {s.model: s for s in steps}, status=status, **fields)


def sequence(letter, length):
    """The captures of one sequence. Every sequence has the same ID, as a client may reuse it."""
    return [
        capture(
            f"{letter}{n}",
            call(
                sequence_id=7,
                flags=0 if n else SEQUENCE_START,
                sequence=SequencePlace(ord(letter), n, f"{letter}{n - 1}" if n else ""),
            ),
        )
        for n in range(length)
    ]


@pytest.fixture
def fetch(tmp_path):
    def fetch(captures, model="m", limit=100):
        CaptureStore(tmp_path, 1 << 20).write([(each, False) for each in captures])
        return fetch_traffic(tmp_path, model, limit)

    return fetch


def names(traffic):
    return [" ".join(request.capture.span_id for request in case) for case in traffic.cases]


def test_the_latest_requests_come_oldest_first(fetch):
    assert names(fetch([capture(name, call()) for name in "abc"], limit=2)) == ["b", "c"]


def test_sequences_are_put_in_order_however_they_were_written(fetch):
    captures = [*sequence("a", 4), *sequence("b", 3)]
    random.Random(1).shuffle(captures)

    assert sorted(names(fetch(captures))) == ["a0 a1 a2 a3", "b0 b1 b2"]


def test_a_sequence_is_cut_at_its_first_gap(fetch):
    a, b = sequence("a", 5), sequence("b", 2)

    traffic = fetch([*a[:2], *a[3:], b[1]])

    assert names(traffic) == ["a0 a1"] and "3 requests" in traffic.notes[0]


def test_the_limit_does_not_cut_off_the_start_of_a_sequence(fetch):
    assert names(fetch([*sequence("a", 2), *sequence("b", 4)], limit=1)) == ["b0 b1 b2 b3"]


def test_older_captures_are_grouped_by_their_flags(fetch):
    flags = [0, SEQUENCE_START, SEQUENCE_END, 0, SEQUENCE_START | SEQUENCE_END]
    old = [capture(str(n), call(sequence_id=7, flags=f), status="") for n, f in enumerate(flags)]

    assert names(fetch(old)) == ["1 2", "4"]


def test_the_pipeline_has_the_models_that_a_batch_mate_called_and_no_others(fetch):
    steps = call("m", callers=("top",)), call("sibling", callers=("top",), start_ns=5)
    shared = call("below", callers=("top", "m"), kept_in="mate")

    traffic = fetch([capture("a", call("top"), *steps, shared=[shared])])

    assert set(traffic.latest_calls()) == {"m", "below"}


def test_the_latest_version_is_that_of_the_request_that_began_last(fetch):
    new, old = (capture(v, call(version=v), wall_ns=int(v)) for v in "21")

    assert fetch([new, old]).latest_calls()["m"].version == "2"


def test_with_no_captures_it_says_how_to_get_some(tmp_path):
    with pytest.raises(ReplayError, match="--capture all"):
        fetch_traffic(tmp_path, "m", 10)


def test_a_misspelt_name_gets_the_models_that_have_captures(fetch):
    with pytest.raises(ReplayError, match="have captures: `embed`, `pool`"):
        fetch([capture("a", call("embed"), call("pool"))], "embde")


def test_the_first_release_s_captures_are_traffic(tmp_path):
    shutil.copy(ROOT / "tests/e2e/replay/format-1/captures.sqlite", tmp_path)

    assert set(fetch_traffic(tmp_path, "pipeline", 10).latest_calls()) == {"pipeline", "divide"}
    assert len(fetch_traffic(tmp_path, "divide", 10).cases) == 1

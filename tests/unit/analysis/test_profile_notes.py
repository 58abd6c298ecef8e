"""What `why` and `trace` say about a step's profile, and when they say nothing."""

import pytest

from clearspan.analysis.profile import profile_summary
from clearspan.analysis.tree import SpanNode
from clearspan.render.details import details_of
from clearspan.render.explanation.profile import profile_notes

MS = 10**6
FRAMES = [
    *(
        {"file": "m/model.py", "line": line, "function": "execute", "own": True, "source": "f()"}
        for line in range(10)
    ),
    {"file": "ssl.py", "line": 9, "function": "read"},
]


def stack(*frames, ms=100, **parts):
    scaled = {key: value * MS if key.endswith("_ns") else value for key, value in parts.items()}
    return {"frames": frames, "wall_ns": ms * MS, "cpu_ns": 0} | scaled


def step(*stacks, step_ms=120, samples=5, **more):
    facts = {"samples": samples, "frames": FRAMES, "stacks": stacks, **more}
    facts["wall_ns"] = sum(each["wall_ns"] for each in stacks)
    events = [{"name": "profile", "time_ns": 0, "attributes": facts}] if stacks else []
    attributes = {"clearspan.span.kind": "model"}
    return SpanNode(
        {"name": "m", "start_ns": 0, "attributes": attributes, "events": events}, step_ms * MS
    )


def notes(*stacks, **options):
    return list(profile_notes(profile_summary(step(*stacks, **options))))


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ({}, "waited"),
        ({"cpu_ns": 95}, "computed"),
        ({"cpu_ns": 50}, "computed for 50 ms and waited for the rest"),
        (
            {"cpu_ns": 20, "runnable_ns": 75},
            "computed for 20 ms and waited 75 ms for a free CPU core",
        ),
        ({"other_cpu_ns": 90}, "waited while other threads or tasks of its worker computed"),
        ({"bls": True}, "waited for its call to another model"),
    ],
)
def test_the_note_says_whether_the_line_computed_or_waited(parts, said):
    assert notes(stack(7, **parts)) == [
        f"m/model.py:7 (`f()`) took 100 ms, 100% of the 100 ms sampled; it {said}"
    ]


def test_time_goes_to_the_models_innermost_line_with_the_call_below_it():
    (note,) = notes(stack(2, 7, 10, ms=60), stack(3, 7, ms=30), stack(2, ms=10), shared=True)

    assert note.startswith(
        "m/model.py:7 (`f()`) took 90 ms, 90% of the 100 ms sampled for its batch"
    )
    assert note.endswith("60 ms of it in `read` (ssl.py:9)")


def test_time_that_is_spread_out_blames_no_line():
    (note,) = notes(*(stack(line, ms=10) for line in range(10)))

    assert note.startswith("no one line stands out")


def test_an_inferred_line_comes_with_its_doubt():
    _, caveat = notes(stack(7, cpu_ns=100, inferred_ns=100, first_line=5, last_line=7), samples=1)

    assert "GIL was held" in caveat and "lines 5 to 7" in caveat


def test_a_profile_that_is_longer_than_its_cancelled_step_says_so():
    assert "ran on after the request had ended" in notes(stack(7), step_ms=40)[-1]


def test_nothing_is_said_without_enough_evidence():
    assert notes() == []
    assert notes(stack(7), samples=2) == []
    assert notes(stack(7), step_ms=2000) == []
    assert notes(stack(7, ms=10), stack(ms=100)) == []


def test_a_trace_shows_the_top_lines_and_not_the_raw_event():
    node = step(*(stack(line, ms=line) for line in range(1, 6)))
    brief, whole = (details_of(node, 0, everything=everything) for everything in (False, True))

    assert {detail.label for detail in whole} == {"profile"}
    assert brief[1].text == "33% 5.0 ms m/model.py:5 waited: f()"
    assert (len(brief), len(whole)) == (4, 6)

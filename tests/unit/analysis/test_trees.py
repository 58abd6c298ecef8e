"""The views on trees that are hard to get from one server: remote, skewed, deep or broken."""

import io
from xml.etree.ElementTree import fromstring

from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from clearspan.analysis.critical_path import critical_intervals, critical_path
from clearspan.analysis.divergence import diff_document
from clearspan.analysis.tree import tree_of
from clearspan.otlp.conversion import flatten
from clearspan.render.html.report import render_html
from clearspan.render.terminal.waterfall import render_trace
from clearspan.render.terminal.why import render_why
from unit.analysis.span_builders import MS, span, trace


def path_ms(*spans):
    parts = critical_path(tree_of(trace(*spans)))
    return {(part.model, part.stage): part.ns // MS for part in parts}


def printed(page):
    console = Console(file=io.StringIO(), width=80)
    console.print(page, crop=False)
    return console.file.getvalue()


def test_of_parallel_steps_only_the_one_that_was_waited_for_is_on_the_path():
    path = path_ms(
        span("both", "root", "model", 0, 100),
        span("quick", "both", "model", 0, 30),
        span("slow", "both", "model", 0, 90),
        span("join", "both", "model", 90, 100),
    )

    assert path == {("slow", "gateway"): 90, ("join", "gateway"): 10}


def test_a_step_is_split_into_its_waits_its_work_and_an_engines_own_spans():
    path = path_ms(
        span("m", "root", "model", 2, 97, responses__paused_ns=20 * MS),
        span("q", "m", "queue", 2, 30, queue__batching_ns=8 * MS),
        span("e", "m", "execute", 30, 95, execute__input_ns=3 * MS),
        span("prefill", "e", "inner", 35, 45),
    )

    assert path == {
        ("", "receive"): 2,
        ("m", "batching_delay"): 8,
        ("m", "busy_instance"): 20,
        ("m", "slow_reader"): 20,
        ("m", "transfer"): 5,
        ("m", "execute"): 32,
        ("m", "prefill"): 10,
        ("", "reply"): 3,
    }


def test_a_remote_process_with_a_clock_that_is_ahead_is_part_of_the_tree():
    spans = (
        span("near", "root", "model", 0, 100),
        span("call", "near", "execute", 0, 100),
        span("rpc", "call", "request", 15, 110),
        span("far", "rpc", "model", 20, 105),
        span("q", "far", "queue", 20, 90),
    )

    assert path_ms(*spans)["far", "busy_instance"] == 70
    assert "\n    └ far " in printed(render_trace(trace(*spans), 80))


def test_time_in_a_remote_step_is_not_transfer_with_or_without_the_remotes_spans():
    near = (
        span("near", "root", "model", 0, 100),
        span("call", "near", "execute", 0, 98, batch__reason="remote", execute__input_ns=MS),
    )
    far = (
        span("rpc", "call", "request", 10, 90),
        span("far", "rpc", "model", 20, 80),
        span("e", "far", "execute", 20, 80),
    )

    assert path_ms(*near) == {("near", "gateway"): 3, ("near", "remote_call"): 97}
    assert path_ms(*near, *far) == {
        ("near", "gateway"): 3,
        ("near", "remote_call"): 37,
        ("far", "execute"): 60,
    }


def test_the_cache_and_the_time_between_steps_have_their_own_names():
    path = path_ms(
        span("chain", "root", "model", 0, 100, cache="miss"),
        span("hit", "chain", "model", 10, 40, cache="hit", backpressure_ns=20 * MS),
        span("miss", "chain", "model", 45, 100, cache="miss"),
        span("q", "miss", "queue", 45, 60, queue__response_cache_ns=15 * MS),
        span("e", "miss", "execute", 60, 100),
    )

    assert path == {
        ("chain", "response_cache"): 10,
        ("hit", "backpressure"): 20,
        ("hit", "response_cache"): 10,
        ("chain", "gateway"): 5,
        ("miss", "response_cache"): 15,
        ("miss", "execute"): 40,
    }


def test_a_models_own_spans_may_nest_without_end():
    nested = [span(f"s{n}", f"s{n - 1}", "inner", 0, 100) for n in range(3000)]

    page = printed(render_trace(trace(*nested), 80))

    assert "s2999" in page
    assert path_ms(*nested)


@st.composite
def traces(draw):
    """Any parents, times and kinds, in any order."""
    ids = [f"s{number}" for number in range(draw(st.integers(0, 8)))]
    kinds = st.sampled_from(["request", "model", "queue", "execute", "inner"])
    times = st.integers(-20, 120)
    spans = [
        span(
            id,
            draw(st.sampled_from(["root", "lost", *ids[:number]])),
            draw(kinds),
            draw(times),
            draw(st.none() | times),
        )
        for number, id in enumerate(ids)
    ]
    return trace(*draw(st.permutations(spans)))


@settings(max_examples=150)
@given(traces())
def test_any_tree_is_shown_whole_and_its_critical_path_adds_up(document):
    root = tree_of(document)

    assert len(list(root.walk())) == len(document["spans"])
    assert sum(part.ns for part in critical_path(root)) == document["duration_ns"]
    assert sum(end - start for _, start, end in critical_intervals(root)) == document["duration_ns"]
    assert diff_document(document, document)["differences"] == []
    for page in (render_trace(document, 80), render_why(document)):
        assert max(map(len, printed(page).splitlines())) <= 80
    body = render_html(document).partition("</head>")[2].removesuffix("</html>\n")
    assert fromstring(body).find(".//section[@id='waterfall']") is not None


def test_attributes_are_flattened_to_what_opentelemetry_allows():
    nested = {"a": [{"b": [1, 2], "c": None}], "mixed": [1, "x"], "big": 2**64, "none": []}

    assert flatten(nested) == {
        "a.0.b": [1, 2],
        "mixed.0": 1,
        "mixed.1": "x",
        "big": str(2**64),
        "none": [],
    }

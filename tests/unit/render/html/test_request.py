"""A request's page, for traces and failures that are hard to get from a real server."""

import pytest

from clearspan.console.pages.request import request_page
from clearspan.console.recent_answers import RecentAnswers
from clearspan.console.visit import Visit
from clearspan.readers.base import Reader, ReadError
from clearspan.render.html.report import render_html
from clearspan.render.html.request.lanes import TimeAxis
from unit.analysis.span_builders import EPOCH, MS, span, trace

USUAL = {"requests": 9, "median_ns": 10 * MS, "p90_ns": 12 * MS, "stages": [], "models": []}


class CannedReader(Reader):
    """Answers with the documents that it was given, by path, and fails for any other."""

    def __init__(self, documents):
        self.documents, self.queries = documents, {}

    def get(self, path, **query):
        self.queries[path] = query
        if path not in self.documents:
            raise ReadError(f"{path} timed out.")
        return self.documents[path]


def page_of(document, **others):
    reader = CannedReader({"traces/id": document, **others})
    view = request_page(Visit(reader, "/traces/id", {}), "id", RecentAnswers(fresh_secs=0))
    return view.content[0], reader


def text_of(page, path="."):
    return "".join(page.find(path).itertext())


def having(page, kind):
    return [part for part in page.iter() if kind in part.get("class", "").split()]


def one_step():
    return trace(
        span("m", "root", "model", 0, 100), span("e", "m", "execute", 0, 100, batch__size=1)
    )


def deploy():
    builds = {"before": "1", "after": "2", "now": "2"}
    model = {side: {"version": version, "hash": "h"} for side, version in builds.items()}
    change = {"kind": "deploy", "at_ns": (EPOCH - 5000) * MS, "slowed": None, "example_id": None}
    change["models"] = [model | {"model": "m", "via": None}]
    return {"usual": USUAL, "change": change, "steps": []}


def test_failed_secondary_reads_are_named_and_the_page_stays():
    page, _ = page_of(one_step())

    why = text_of(page, "section[@id='why']")
    assert "surroundings/root timed out." in why
    assert "100 ms went on executing m" in why
    assert "no healthy request" not in why
    assert "traces timed out." in text_of(page, "section[@id='comparison']")
    assert page.find("section[@id='waterfall']") is not None


def test_the_typical_request_is_from_before_the_deploy_and_nearest_to_the_usual_time():
    def listed(id, ms, **changes):
        return {"span_id": id, "model": "m", "kind": "http", "duration_ns": ms * MS} | changes

    others = [listed("load", 10, kind="load"), listed("outer", 10, model="ensemble")]
    documents = {
        "surroundings/root": deploy(),
        "traces": {"traces": [*others, listed("far", 30), listed("near", 11)]},
        "traces/near": trace(total_ms=11),
    }

    _, reader = page_of(one_step(), **documents)

    assert list(reader.queries) == ["traces/id", "surroundings/root", "traces", "traces/near"]
    assert reader.queries["traces"]["until_ns"] < deploy()["change"]["at_ns"]


def test_a_shared_file_names_the_zone_of_a_deploys_time():
    assert "replaced version 1, at 2023-11-14 22:13:15 UTC" in render_html(one_step(), deploy())


def test_of_parallel_steps_only_the_awaited_one_has_the_critical_path():
    page, _ = page_of(
        trace(
            span("both", "root", "model", 0, 100),
            span("quick", "both", "model", 0, 30),
            span("slow", "both", "model", 0, 90),
            span("queue", "slow", "queue", 0, 40),
        )
    )

    marks = {
        having(row, "span-name")[0].text: [
            (m.get("x"), m.get("width")) for m in having(row, "critical")
        ]
        for row in having(page, "span-row")
    }
    assert marks == {
        "request": [],
        "both": [("90.000%", "10.000%")],
        "quick": [],
        "slow": [("0.000%", "90.000%")],
    }


def test_the_remote_part_of_a_request_links_to_the_whole():
    document = trace(
        span("near", "root", "model", 0, 100),
        span("call", "near", "execute", 0, 100),
        span("rpc", "call", "request", 10, 90, server="node-2:8001"),
        span("far", "rpc", "model", 20, 80),
    )

    page, _ = page_of(document | {"span_id": "rpc", "caller": "gateway:8000"})

    assert page.find("header//a[@href='/traces/root']") is not None
    assert "gateway:8000" in text_of(page, "header")
    assert "node-2:8001" in text_of(page, "section[@id='waterfall']")


def test_batch_mates_are_linked_from_the_trace_alone():
    execute = span("e", "m", "execute", 0, 100, batch__size=2) | {"links": [{"span_id": "mate"}]}

    page, _ = page_of(trace(span("m", "root", "model", 0, 100), execute))

    assert page.find("section[@id='neighbours']//a").get("href") == "/traces/mate"


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"status": "cancelled"}, "Request to m was cancelled after 100 ms"),
        ({"kind": "event", "model": ""}, "Event was part of no request"),
        ({"more_matches": 2}, "That ID also names 2 other requests"),
        ({"client": "billing"}, "Clientbilling"),
    ],
)
def test_the_heading_says_what_kind_of_record_it_is(changes, said):
    page, _ = page_of(trace() | changes)

    assert said in text_of(page, "header")


@pytest.mark.parametrize("total_ns", [0, 1, *(7**power for power in range(5, 19))])
def test_an_axis_of_any_length_has_a_few_ticks(total_ns):
    assert 1 <= len(TimeAxis(0, total_ns).ticks()) <= 5

"""A store of format version 1, as `make_fixture.py` left it, still reads as it did then."""

import json
import shutil
import typing
from pathlib import Path

import pytest

from clearspan.analysis.documents import trace_document
from clearspan.storage.queries import TraceFilter, find, search
from clearspan.storage.sqlite_store import SqliteStore
from clearspan.tracing.records import Kind
from e2e.stores.samples import put, record
from harness import subset

FIXTURE = Path(__file__).with_name("format-1")
TRACES = [json.loads(line) for line in (FIXTURE / "traces.jsonl").read_text().splitlines()]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "state")


def test_every_record_gives_the_document_that_it_gave_then(folder):
    store = SqliteStore.open_to_read(folder)

    records = search(store, TraceFilter(limit=1000))

    assert [found.span_id for found in records] == [trace["span_id"] for trace in TRACES]
    for trace in TRACES:
        now = json.loads(json.dumps(trace_document(find(store, trace["span_id"]), private=True)))
        assert subset(now, trace) == trace


def test_a_server_can_go_on_writing_to_it(folder):
    store = SqliteStore(folder, 64 << 20)

    assert put(store, [record(), record("flagged"), record("error")]) == 0
    assert len(search(store, TraceFilter(limit=1000))) == len(TRACES) + 3


def test_it_holds_every_kind_of_record():
    spans = [span for trace in TRACES for span in trace["spans"]]
    values = {(key, str(value)) for span in spans for key, value in span["attributes"].items()}

    assert {trace["kind"] for trace in TRACES} == set(typing.get_args(Kind))
    assert {trace["status"] for trace in TRACES} == {"ok", "flagged", "error", "cancelled"}
    assert {event["name"] for span in spans for event in span["events"]} >= {
        *("response", "future", "finding", "log")
    }
    assert values >= {
        *(("clearspan.origin", origin) for origin in ("step", "call", "warmup")),
        ("clearspan.batch.size", "2"),
        ("clearspan.cache", "hit"),
        ("clearspan.span.kind", "inner"),
    }
    assert any(key == "clearspan.folded" for key, _ in values)
    assert any(
        sum(span["attributes"]["clearspan.span.kind"] == "request" for span in trace["spans"]) > 1
        for trace in TRACES
    )

"""Builds trace documents by hand, with times in milliseconds."""

MS = 10**6
EPOCH = 1_700_000_000_000


def span(id, parent, kind, start_ms, end_ms, **attributes):
    named = {f"clearspan.{key.replace('__', '.')}": value for key, value in attributes.items()}
    return {
        "span_id": id,
        "parent_id": parent,
        "name": id,
        "start_ns": (EPOCH + start_ms) * MS,
        "end_ns": None if end_ms is None else (EPOCH + end_ms) * MS,
        "status": "running" if end_ms is None else "ok",
        "attributes": {"clearspan.span.kind": kind} | named,
        "events": [],
        "links": [],
    }


def trace(*spans, total_ms=100):
    return {
        **dict.fromkeys(("request_id", "route", "code", "more_matches"), ""),
        "span_id": "root",
        "trace_id": "0" * 32,
        "kind": "http",
        "model": "m",
        "status": "ok",
        "start_ns": EPOCH * MS,
        "duration_ns": total_ms * MS,
        "findings": [],
        "spans": [span("root", None, "request", 0, total_ms), *spans],
    }

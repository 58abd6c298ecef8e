"""What the terminal and the web page both show of a trace: its header, rows and findings."""

import json
import re
from collections.abc import Iterator
from typing import Any

from clearspan_engines.findings.catalogue.requests import REQUEST_CANCELLED
from clearspan_engines.findings.finding import Finding

from .. import wording
from ..analysis.model_queue import is_model_queue
from ..analysis.tree import SpanNode
from ..tracing.schema import Document

PROTOCOL_NAMES = {"http": "HTTP", "grpc": "gRPC", "grpc_stream": "gRPC stream"}
NON_REQUEST_KINDS = ("load", "event")
_SHOWN_ELSEWHERE = {"where", "line", "column"}
_OUTCOMES = {
    "ok": ("succeeded", "in"),
    "flagged": ("succeeded with a warning", "in"),
    "error": ("failed", "after"),
    "cancelled": ("was cancelled", "after"),
    "running": ("is still running", "after"),
}
_SUBJECTS = {"load": ("Load", "of"), "internal": ("Call", "to"), "event": ("Event", "in")}


def subject_words(trace: Document) -> tuple[str, str]:
    """Return a noun for a trace, and the preposition that leads to its model: "Request", "to"."""
    return _SUBJECTS.get(trace["kind"], ("Request", "to"))


def outcome_words(trace: Document) -> tuple[str, str]:
    """Say how a request ended, and when: "failed", "after 2.0 ms"."""
    outcome, joint = _OUTCOMES[trace["status"]]
    return outcome, f"{joint} {wording.duration(trace['duration_ns'])}"


def more_matches_note(trace: Document) -> str:
    others = wording.counted(trace["more_matches"], "other request")
    return f"That ID also names {others}. Failed ones come first, then the newest."


def header_facts(trace: Document) -> list[str]:
    """List a request's protocol and status, its deadline and its request ID, where it has them."""
    root = next(span for span in trace["spans"] if span["span_id"] == trace["span_id"])
    attributes = root["attributes"]
    facts = []
    if protocol := PROTOCOL_NAMES.get(trace["kind"]):
        status = attributes.get("http.response.status_code") or attributes.get("rpc.status_code")
        facts.append(f"{protocol} {status}" if status else protocol)
    if allowed_ns := attributes.get("clearspan.request.deadline_ns"):
        facts.append(f"deadline {wording.duration(allowed_ns)}")
    if trace["request_id"]:
        facts.append(f"request id {trace['request_id']}")
    return facts


def rows_below(node: SpanNode) -> list[SpanNode]:
    """List the spans that get a row below this one. Queue and execute share their step's row."""
    rows: list[SpanNode] = []
    for child in node.children:
        is_stage = node.kind == "model" and child.kind in ("queue", "execute")
        rows += child.children if is_stage else [child]
    return rows


def queue_of(node: SpanNode) -> SpanNode | None:
    """Return the span for the part of a row that is drawn as a wait, which may be all of it."""
    return node if is_model_queue(node) else node.stage("queue")


def outcome_of(node: SpanNode) -> str:
    """Return running, cancelled, error, flagged or ok, which decides a span's colour."""
    if node.is_running:
        return "running"
    if node.span["status"] == "error":  # A step that was cancelled is not to blame.
        return "cancelled" if node.error == REQUEST_CANCELLED.name else "error"
    severities = {event["attributes"]["severity"] for event in node.events("finding")}
    return "flagged" if severities - {"info"} else "ok"


def title_of(node: SpanNode) -> tuple[str, str]:
    """Return a span's name, and a suffix that tells it from others of that name."""
    version = f" v{number}" if (number := node.get("model.version")) else ""
    lineage = f" #{'.'.join(map(str, indexes))}" if (indexes := node.get("lineage")) else ""
    if node.kind == "request" and node.get("request.kind") != "load":
        return "remote request" if node.parent else "request", ""
    if model := node.get("cold_start.model"):
        return "cold start", f" of {model}"
    return node.name, version + lineage


def finding_of(document: Document) -> Finding:
    """Rebuild a finding from its document. The debug API does not give its status."""
    facts = {key: value for key, value in document.items() if key in Finding.__struct_fields__}
    return Finding(**facts, status="UNKNOWN")


def finding_notes(finding: Finding) -> Iterator[str]:
    """Yield a note for each piece of context that the message, place and hint do not give."""
    already_shown = f"{finding.message}\n{finding.hint}\n{finding.context.get('where', '')}"
    for key, value in finding.context.items():
        shown = _as_text(value)
        if key in _SHOWN_ELSEWHERE or not shown:
            continue
        is_series = isinstance(value, (list, tuple)) and len(value) > 2
        sought = shown.strip("[]") if is_series else shown
        if not re.search(rf"(?<!\w){re.escape(sought)}(?!\w)", already_shown):
            label = key.replace("_", " ")
            yield f"{label} {shown}" if key.endswith("_at") else f"{label}: {shown}"


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, (list, tuple)) and value and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return json.dumps(value, ensure_ascii=False, default=str)

"""The page that `clearspan why` prints: the cause, the evidence, and what to do next."""

import re
import shlex
from collections.abc import Iterator

from ... import wording
from ...analysis.tree import SpanNode, tree_of
from ...analysis.verdict import blamed_step, verdict_document
from ...tracing.schema import Document
from ..outline import finding_of
from .finding import add_finding
from .headers import add_header, add_next_steps
from .neighbours import batch_failure_notes
from .page import TextPage, cell, styled
from .timing import add_timing, time_matters

_SHOWN_AS_EVIDENCE = ("call_path", "version", "instance")
_TRACEBACK_LINES = 12
_WORKER_FRAMES = re.compile(r'\A(  File "[^"\n]*/clearspan_engines/.*\n(    .*\n)*)+(?=  File)')
_LOG_LINES = 5
_LABEL_COLUMNS = 9
_MAX_OTHER_FINDINGS = 3


def render_why(trace: Document, baseline: Document | None = None, flags: str = "") -> TextPage:
    """Render a trace's verdict. `flags` goes on each suggested command."""
    verdict = verdict_document(trace, baseline)
    page = TextPage()
    add_header(page, trace)
    if cause := verdict["cause"]:
        page.blank_line()
        context = cause["context"].items()
        remaining = {k: v for k, v in context if k not in _SHOWN_AS_EVIDENCE or not verdict["step"]}
        add_finding(page, finding_of(cause | {"context": remaining}))
        _add_evidence(page, trace, verdict)
    _add_other_findings(page, [f for f in trace["findings"] if f is not cause])
    if time_matters(trace, verdict):
        add_timing(page, verdict)
    add_next_steps(page, _next_steps(trace, verdict), flags)
    remote_id = cause and cause["context"].get("remote_span_id")
    if remote_id and all(span["span_id"] != remote_id for span in trace["spans"]):
        page.blank_line()
        page.paragraph("The server that ran that step has its own trace, with any traceback:")
        page.row(f"  clearspan why {remote_id} --url ITS_HTTP_ADDRESS")
    return page


def _add_evidence(page: TextPage, trace: Document, verdict: Document) -> None:
    cause = verdict["cause"]
    root = tree_of(trace)
    step = blamed_step(root, cause)
    facts = list(_step_facts(step)) if step else []
    if verdict["verdict"] == "failed" and verdict["step"]:
        facts += [("batch", note) for note in batch_failure_notes(verdict)]
    if facts:
        page.heading("Evidence")
    previous = ""
    for label, fact in facts:
        shown = "" if label == previous else label
        page.paragraph(fact, lead=styled("  ", cell((shown, "dim"), _LABEL_COLUMNS)))
        previous = label
    _add_excerpt(page, "Traceback", _traceback_lines(cause), _TRACEBACK_LINES)
    logs = [log["attributes"]["text"] for log in (step or root).events("log")]
    printed = [line for text in logs for line in text.splitlines()]
    _add_excerpt(page, "What it printed", printed, _LOG_LINES)
    if not trace["private"]:
        page.blank_line()
        page.faint("Source lines, tracebacks and logs need the debug token: give --token.")


def _traceback_lines(finding: Document) -> list[str]:
    """Return a traceback without its title, or the carets that wrapping would misplace."""
    traceback = finding.get("traceback", "")
    if folder := re.match(r"[^/]+/[^/]+/", str(finding["context"].get("where", ""))):
        # The model's files are named as the finding names them.
        traceback = re.sub(rf'(?<=File ")[^"\n]*/(?={re.escape(folder[0])})', "", traceback)
    # The worker's frames, above the model's first, are the same every time.
    traceback = _WORKER_FRAMES.sub("", traceback)
    lines = traceback.splitlines()
    return [line for line in lines if line.strip(" ^~") and not line.startswith("Traceback (most")]


def _step_facts(step: SpanNode) -> Iterator[tuple[str, str]]:
    version, instance = step.get("model.version"), step.get("model.instance")
    names = [_name_with_server(node) for node in step.ancestry() if node.kind == "model"][::-1]
    place = " > ".join(names) + (f", version {version}" if version else "")
    yield "step", place + (f", on {instance}" if instance else "")
    for tensor in step.get("inputs", ()):
        origin = f", from {tensor['producer']}" if tensor.get("producer") else ""
        yield "given", wording.tensor(tensor) + origin
    if (count := step.get("responses.count", 0)) > 1:
        yield "made", f"{wording.counted(count, 'response')}, the last with"
    for tensor in step.get("outputs", ()):
        yield "made", wording.tensor(tensor)
    for future in step.futures():
        if future["state"] in ("failed", "leaked"):
            made = f", made at {future['where']}" if "where" in future else ""
            yield "future", f"{wording.future(future)} {future['state']}{made}"


def _name_with_server(step: SpanNode) -> str:
    """Name a step. If it is the first on a remote server, add that server's address."""
    request = step.parent
    if request is None or request.kind != "request" or request.parent is None:
        return step.name
    caller = next((node for node in request.ancestry() if node.kind == "model"), request)
    return f"{step.name} (at {caller.get('model.instance', 'another server')})"


def _add_excerpt(page: TextPage, title: str, lines: list[str], limit: int) -> None:
    if lines:
        cut = f" (the last {limit} of {len(lines)} lines)" if len(lines) > limit else ""
        page.heading(title + cut)
    for line in lines[-limit:]:
        body = line.expandtabs(4).lstrip(" ")
        page.paragraph(body, lead=" " * min(30, 2 + len(line.expandtabs(4)) - len(body)))


def _add_other_findings(page: TextPage, findings: list[Document]) -> None:
    for finding in findings[:_MAX_OTHER_FINDINGS]:
        page.blank_line()
        add_finding(page, finding_of(finding))
    if rest := findings[_MAX_OTHER_FINDINGS:]:
        page.blank_line()
        codes = ", ".join(dict.fromkeys(finding["code"] for finding in rest))
        page.paragraph(f"The trace has {wording.counted(len(rest), 'more finding')}: {codes}.")


def _next_steps(trace: Document, verdict: Document) -> dict[str, str]:
    """Map each command that is worth running next to its purpose."""
    id = wording.short_id(trace["span_id"])
    purposes = {f"trace {id}": "every step, with its tensors"}
    batch = (verdict["step"] or {}).get("batch") or {}
    suspect = batch.get("suspect")
    if suspect and suspect["span_id"] != trace["span_id"] and verdict["verdict"] != "ok":
        purposes[f"trace {wording.short_id(suspect['span_id'])}"] = "the batch mate"
    if (change := verdict["change"]) and verdict["slow"]:
        if before := change["example_id"]:
            purposes[f"diff {wording.short_id(before)} {id}"] = "compare it with an earlier request"
        purposes[f"why --model {shlex.quote(trace['model'])}"] = "diagnose the whole service"
    if any(span["attributes"].get("clearspan.request.captured") for span in trace["spans"]):
        purposes[f"replay {id}"] = "send it again"
        if batch.get("size", 1) > 1:
            purposes[f"replay {id} --with-batch"] = "send its whole batch again"
    if trace["status"] == "running":
        purposes["ps"] = "the line that it is on now"
    if cause := verdict["cause"]:
        purposes[f"explain {cause['code']}"] = "what this code means"
    return purposes

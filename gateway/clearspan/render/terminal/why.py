"""The page that `clearspan why` prints: the cause, the evidence, and what to do next."""

from ... import wording
from ...analysis.tree import tree_of
from ...analysis.verdict import blamed_step, verdict_document
from ...tracing.schema import Document
from ..explanation.evidence import (
    REMOTE_TRACE,
    cause_without_evidence,
    evidence_facts,
    next_steps,
    remote_trace_command,
    traceback_lines,
)
from ..explanation.timing import time_matters
from ..outline import finding_of
from ..skip_wording import skip_line
from .finding import add_finding
from .headers import add_header, add_next_steps
from .page import TextPage
from .timing import add_timing

_TRACEBACK_LINES = 12
_LOG_LINES = 5
_MAX_OTHER_FINDINGS = 3


def render_why(trace: Document, baseline: Document | None = None, flags: str = "") -> TextPage:
    """Render a trace's verdict. `flags` goes on each suggested command."""
    verdict = verdict_document(trace, baseline)
    page = TextPage()
    add_header(page, trace)
    if cause := verdict["cause"]:
        page.blank_line()
        add_finding(page, finding_of(cause_without_evidence(verdict)))
        _add_evidence(page, trace, verdict)
    _add_other_findings(page, [f for f in trace["findings"] if f is not cause])
    if time_matters(trace, verdict):
        add_timing(page, verdict)
    _add_skips(page, verdict["skipped"])
    add_next_steps(page, next_steps(trace, verdict), flags)
    if command := remote_trace_command(trace, cause):
        page.blank_line()
        page.paragraph(REMOTE_TRACE)
        page.row(f"  {command}")
    return page


def _add_evidence(page: TextPage, trace: Document, verdict: Document) -> None:
    cause = verdict["cause"]
    root = tree_of(trace)
    step = blamed_step(root, cause)
    page.labelled_facts("Evidence", evidence_facts(verdict, step))
    _add_excerpt(page, "Traceback", traceback_lines(cause), _TRACEBACK_LINES)
    logs = [log["attributes"]["text"] for log in (step or root).events("log")]
    printed = [line for text in logs for line in text.splitlines()]
    _add_excerpt(page, "What it printed", printed, _LOG_LINES)
    if not trace["private"]:
        page.blank_line()
        page.faint("Source lines, tracebacks and logs need the debug token: give --token.")


def _add_skips(page: TextPage, skips: list[Document]) -> None:
    if skips:
        page.heading("Skipped steps")
    for skip in skips:
        nesting = "".join(f"{name} > " for name in skip["call_path"][1:])
        page.paragraph(nesting + skip_line(skip), lead="  ")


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

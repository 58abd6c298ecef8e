"""The page's first section: the verdict of `clearspan why`, in the same sentences."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from .... import wording
from ....analysis.verdict import blamed_step
from ....tracing.schema import Document
from ...explanation import evidence, timing, tokens
from ...stage_wording import stage_label
from ..components import TableColumn, badge, card, link, notice, prose, share_with_meter, table
from ..elements import Content, element
from .facts import RequestReport
from .finding import finding_notice
from .parts import breakable, disclosure, labelled, remark_list, request_link

_SHOWN_FINDINGS = 3
_SHORT_ID = re.compile(rf"\b([0-9a-f]{{{wording.SHORT_ID_CHARS}}})\b")
# The page itself shows what the other suggested commands would.
_COMMANDS = ("replay", "explain", "ps")
_TIMES = (TableColumn("Took", "number"), TableColumn("Usual", "number"))


def why_section(report: RequestReport) -> Element | None:
    trace, verdict = report.trace, report.verdict
    parts: list[Content] = []
    if cause := verdict["cause"]:
        headline = finding_notice(report, evidence.cause_without_evidence(verdict))
        parts.append(element("div.verdict", headline, _evidence(report, cause)))
    others = [finding_notice(report, each) for each in trace["findings"] if each is not cause]
    parts += others[:_SHOWN_FINDINGS]
    if rest := others[_SHOWN_FINDINGS:]:
        more = wording.counted(len(rest), "more finding")
        parts.append(disclosure(more, element("div.stack", *rest)))
    if timing.time_matters(trace, verdict):
        parts.append(element("div.verdict", _timing(report), _critical_path(report)))
    if report.baseline_problem:
        title = "What is usual for this model could not be read"
        parts.append(notice("plain", title, report.baseline_problem))
    if parts and not trace.get("private", True):
        needs_token = "Source lines, tracebacks, logs and profiles need the debug token."
        parts.append(element("p.note", needs_token))
    return card("Why", *parts, id="why") if parts else None


def _evidence(report: RequestReport, cause: Document) -> Element:
    facts = evidence.evidence_facts(report.verdict, blamed_step(report.root, cause))
    parts: list[Content] = []
    if facts:
        linked = ((label, _with_links(report, fact)) for label, fact in facts)
        parts += [element("h3", "Evidence"), labelled("evidence", linked)]
    commands = [
        (
            f"clearspan {words}" + ("" if words.startswith("explain") else report.links.flags),
            purpose,
        )
        for words, purpose in evidence.next_steps(report.trace, report.verdict).items()
        if words.split()[0] in _COMMANDS
    ]
    if remote := evidence.remote_trace_command(report.trace, cause):
        parts += [element("p", evidence.REMOTE_TRACE), element("p", element("code", remote))]
    items = (element("p.inline", element("code", c), element("small", why)) for c, why in commands)
    return element("div.stack", *parts, element("h3", "In a terminal"), *items)


def _timing(report: RequestReport) -> Element:
    verdict = report.verdict
    headline = timing.timing_headline(verdict)
    if report.baseline_problem:
        headline = f"Here, {timing.time_spent(verdict)}."
    elif verdict["slow"]:
        headline = f"{headline[0].upper()}{headline[1:]}."
    remarks = timing.timing_remarks(verdict, report.clock)
    service = report.links.model(verdict["model"]) if verdict["slow"] else ""
    return notice(
        "warning" if verdict["slow"] else "plain",
        headline,
        remark_list((label, _with_links(report, text)) for label, text in remarks),
        element("p", link(service, "Diagnose the whole service")) if service else None,
    )


def _critical_path(report: RequestReport) -> Element:
    verdict = report.verdict
    shown, rest_ns = timing.main_stages(verdict)
    total_ns = rest_ns + sum(part["ns"] for part in shown)
    times = _TIMES if verdict["usual"] else _TIMES[:1]

    def row(name: Content, ns: int, usual_ns: int | None, tone: str) -> list[Content]:
        spelled = [wording.duration(ns), "-" if usual_ns is None else wording.duration(usual_ns)]
        return [name, *spelled[: len(times)], share_with_meter(ns / total_ns, tone)]

    rows = []
    for part in shown:
        is_blamed = verdict["slow"] and part == verdict["bottleneck"]
        name = element(
            "span.inline",
            link(report.links.model(part["model"] or ""), *breakable(part["model"] or "request")),
            element("span.faint", stage_label(part["stage"])),
            badge("warning", "bottleneck") if is_blamed else None,
        )
        rows.append(row(name, part["ns"], part["usual_ns"], "warning" if is_blamed else "info"))
    if rest_ns:
        rows.append(row(element("span.faint", "all else"), rest_ns, None, "plain"))
    columns = (TableColumn("Stage"), *times, TableColumn("Share", "number"))
    note = element("p.note", timing.baseline_note(verdict)) if verdict["usual"] else None
    heading = element("h3", "Critical path")
    parts = (heading, table(columns, rows), note, *_tokens(verdict))
    return element("div.stack", *parts, id="critical-path")


def _tokens(verdict: Document) -> Iterator[Element]:
    if facts := tokens.token_facts(verdict):
        yield element("h3", f"Tokens of {verdict['tokens']['model']}")
        yield labelled("evidence", ((label, [fact]) for label, fact in facts))


def _with_links(report: RequestReport, text: str) -> list[Content]:
    """Format a sentence like `prose`, and link each request ID in it to that request's page."""
    steps = (report.baseline or {}).get("steps", ())
    others = [other["span_id"] for step in steps for other in (*step["mates"], *step["ahead"])]
    others += (other["span_id"] for _, other in tokens.named_requests(report.verdict))
    span_ids = {wording.short_id(span_id): span_id for span_id in others}

    def linked(words: str) -> Iterator[Content]:
        for piece in _SHORT_ID.split(words):
            yield request_link(report, span_ids[piece]) if piece in span_ids else piece

    return [p for part in prose(text) for p in (linked(part) if isinstance(part, str) else [part])]

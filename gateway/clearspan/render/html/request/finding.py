"""A finding as a page shows it: the message, the source line, notes, help and the traceback."""

from xml.etree.ElementTree import Element

from ....tracing.schema import Document
from ...explanation.evidence import traceback_lines
from ...outline import finding_notes, finding_of
from ..components import badge, link, prose, sentence
from ..elements import element, preformatted
from .facts import RequestReport
from .parts import disclosure, remark_list

_TONES = {"error": "error", "warning": "warning"}


def finding_notice(report: RequestReport, document: Document) -> Element:
    finding = finding_of(document)
    tone = _TONES.get(finding.severity, "info")
    remarks = [("note", prose(note)) for note in finding_notes(finding)]
    remarks += [("help", prose(finding.hint))] if finding.hint else []
    traceback = "\n".join(traceback_lines(document))
    group = report.links.finding(finding.code)
    return element(
        f"article.notice.{tone}",
        element(
            "p.inline",
            badge(tone, finding.severity),
            element("span.mono", finding.code),
            link(group, "See all like it") if group else None,
        ),
        element("h3", *sentence(finding.message)),
        _source(str(finding.context.get("where", "")), finding.source),
        remark_list(remarks),
        disclosure("Traceback", preformatted(traceback)) if traceback else None,
    )


def _source(where: str, source: str) -> Element | None:
    if not (where or source):
        return None
    return element(
        "div.source-line",
        element("p.mono", where) if where else None,
        preformatted(source.strip()) if source else None,
    )

"""What the models printed or logged, in order of time."""

from xml.etree.ElementTree import Element

from .... import wording
from ....analysis.tree import SpanNode
from ....tracing.schema import Document
from ..components import badge, card
from ..elements import element
from .facts import RequestReport
from .parts import step_name

_TONES = {"error": "error", "warning": "warning"}


def logs_section(report: RequestReport) -> Element | None:
    logs = [(node, event) for node in report.root.walk() for event in node.events("log")]
    if not logs:
        return None
    logs.sort(key=lambda pair: pair[1]["time_ns"])
    entries = (_entry(node, event, report.root.start_ns) for node, event in logs)
    dropped = sum(node.get("events.dropped", 0) for node in {node for node, _ in logs})
    lost = f"{wording.counted(dropped, 'event')} from the middle, logs or others, were not kept."
    return card(
        "Logs",
        element("ol.log-entries", *entries, tabindex=0, aria_label="Log entries"),
        id="logs",
        note=lost if dropped else "",
    )


def _entry(step: SpanNode, event: Document, origin_ns: int) -> Element:
    facts = event["attributes"]
    tone = _TONES.get(facts["level"])
    lines = facts["text"].rstrip().expandtabs(4).split("\n")
    return element(
        "li",
        element("span.faint.number", f"+{wording.duration(max(0, event['time_ns'] - origin_ns))}"),
        element("span.faint", *step_name(step), " (whole batch)" if facts.get("shared") else None),
        element(
            "div.log-text",
            badge(tone) if tone else None,
            element("div.mono", *(element("div", line or " ") for line in lines)),
        ),
    )

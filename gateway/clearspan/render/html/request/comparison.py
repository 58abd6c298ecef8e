"""How a request differs from another, as `clearspan diff` finds it."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from .... import wording
from ....analysis.divergence import diff_document
from ....tracing.schema import Document
from ...explanation import differences
from ..components import TableColumn, badge, meter, notice
from ..elements import Content, element
from .facts import RequestReport
from .parts import folded_table, request_link

_SHOWN_ROWS = 10


def comparison(report: RequestReport, other: Document, adjective: str) -> Iterator[Element]:
    """Yield the parts of a comparison with the trace `other`, which is "the ADJECTIVE request"."""
    diff = diff_document(other, report.trace)
    sides = {f"{adjective.capitalize()} request": diff["a"], "This request": diff["b"]}
    longest_ns = max(1, *(side["duration_ns"] for side in sides.values()))
    yield element(
        "div.sides", *(_side(report, name, side, longest_ns) for name, side in sides.items())
    )
    if diff["first"] is None:
        yield notice("plain", differences.NO_DIFFERENCE, differences.VALUES_NOT_COMPARED)
        return
    first = differences.first_difference(diff, f"the {adjective} request", "this one")
    if diff["first"]["minor"]:
        yield notice("plain", f"First difference: {first}", differences.ONLY_MINOR)
    else:
        yield notice("warning", f"First difference: {first}")
    columns = [TableColumn(title) for title in ("Step", "What differs", *sides)]
    rows = [
        [" > ".join(each["call_path"]) or "the request", *differences.describe_difference(each)]
        for each in diff["differences"]
    ]
    yield from folded_table(columns, rows, _SHOWN_ROWS)


def _side(report: RequestReport, name: str, side: Document, longest_ns: int) -> Element:
    facts: list[Content] = [
        element("b", name),
        request_link(report, side["span_id"]),
        element("span.faint", report.clock(side["start_ns"])),
        badge(side["status"], side["code"] or ""),
    ]
    took = element("span.number", wording.duration(side["duration_ns"]))
    return element(
        "div", element("p.inline", *facts), took, meter(side["duration_ns"] / longest_ns)
    )

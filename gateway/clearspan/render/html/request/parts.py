"""The small parts that several sections of a request's page use."""

import re
from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element

from .... import wording
from ....analysis.tree import SpanNode
from ...outline import title_of
from ..components import TableColumn, link, table
from ..elements import Content, element
from .facts import RequestReport


def labelled(kind: str, pairs: Iterable[tuple[str, Sequence[Content]]]) -> Element:
    """List values beside their labels. A label that repeats is shown once."""
    made, previous = element(f"dl.labelled.{kind}"), None
    for label, value in pairs:
        if label != previous:
            made.append(element("dt", label))
        made.append(element("dd", *value))
        previous = label
    return made


def remark_list(remarks: Iterable[tuple[str, list[Content]]]) -> Element | None:
    """List notes and help, each under its label."""
    made = labelled("remarks", remarks)
    return made if len(made) else None


def breakable(name: str) -> list[Content]:
    """Let a long name wrap after an underscore, and not in the middle of a word."""
    pieces = re.split(r"(?<=_)(?=[^_])", name)
    return [part for piece in pieces for part in (element("wbr"), piece)][1:]


def step_name(step: SpanNode) -> list[Content]:
    name, suffix = title_of(step)
    return [*breakable(name), element("small", suffix) if suffix else None]


def step_figure(step: SpanNode, caption: str, *content: Content) -> Element:
    """Make the part of a section that is about one step."""
    heading = element("figcaption", element("h3", *step_name(step)), element("span.note", caption))
    return element("figure.step-figure", heading, *content)


def request_link(report: RequestReport, span_id: str) -> Element:
    return link(report.links.request(span_id), element("span.mono", wording.short_id(span_id)))


def disclosure(summary: str, *content: Content) -> Element:
    return element("details.disclosure", element("summary", summary), *content)


def folded_table(
    columns: Sequence[TableColumn], rows: Sequence[Sequence[Content]], shown: int
) -> Iterator[Element]:
    """Yield a table of the first `shown` rows, and then a disclosure that holds any others."""
    yield table(columns, rows[:shown])
    if rest := rows[shown:]:
        yield disclosure(f"{len(rest):,} more", table(columns, rest))


def legend(**meanings: str) -> Element:
    """Explain a drawing's marks. Each keyword is a class that gives a swatch its look."""
    keys = (element("li", element(f"i.key-{kind}"), text) for kind, text in meanings.items())
    return element("ul.swatches", *keys)


def left_out(count: int, noun: str) -> Element | None:
    return element("p.note", f"Not shown: {wording.counted(count, noun)}.") if count > 0 else None


def percentage(share: float) -> str:
    """Format a fraction as an SVG percentage."""
    return f"{min(1, max(0, share)):.3%}"

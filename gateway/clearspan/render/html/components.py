"""The small parts that every page is made of. `styles/base.css` gives them their look.

A *tone* is a class that sets a colour and a symbol, so that nothing rests on colour alone: ok,
flagged or warning, error, running or info, and cancelled or plain.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple
from xml.etree.ElementTree import Element

from ... import wording
from .elements import Content, element

_NAME_IN_BACKTICKS = re.compile(r"`([^`]+)`")
# A phone has room for this many columns of figures. A column of text needs that of two.
_NARROW_ROOM = 5
_DIFF_LINES = {"+": "ins", "-": "del", "@": "span.faint"}


class TableColumn(NamedTuple):
    """A table's column. Its `kind` is "number", "tight" for text that must not wrap, or ""."""

    title: str
    kind: str = ""
    href: str = ""  # This link sorts the table by the column.
    is_sorted: bool = False


def prose(text: str) -> list[Content]:
    """Turn each name in backticks into a <code> element."""
    parts = _NAME_IN_BACKTICKS.split(text)
    return [element("code", part) if index % 2 else part for index, part in enumerate(parts)]


def sentence(text: str) -> list[Content]:
    """Format a message like `prose`, and add the capital and the full stop that it lacks."""
    # A file's name or a term such as gRPC or clearspan must keep its case.
    starts_with_word = re.match(r"(?!clearspan )[a-z]+[ ,]", text)
    text = text[0].upper() + text[1:] if starts_with_word else text
    return prose(text if text.endswith((".", "?", "!")) else f"{text}.")


def paragraphs(content: Iterable[Content]) -> list[Content]:
    """Make a paragraph of each string, and leave the elements as they are."""
    return [element("p", *prose(part)) if isinstance(part, str) else part for part in content]


def link(href: str, *content: Content) -> Element:
    """Make a link, or plain text if there is nowhere to go."""
    return element("a", *content, href=href) if href else element("span", *content)


def badge(tone: str, text: str = "") -> Element:
    return element(f"span.badge.{tone}", text or tone)


def moment(wall_ns: int) -> Element:
    exact = datetime.fromtimestamp(wall_ns / 1e9, UTC).isoformat(timespec="milliseconds")
    return element("time", wording.clock(wall_ns), datetime=exact, title=exact)


def card(title: str, *content: Content, id: str, note: str = "", aside: Content = None) -> Element:
    """Make a section of a page. `note` says how to read it, and `aside` stands by its title."""
    heading = element("h2", title, id=f"{id}-title")
    return element(
        "section.card",
        element("header", heading, aside, element("p.note", *prose(note)) if note else None),
        *content,
        id=id,
        aria_labelledby=f"{id}-title",
    )


def notice(tone: str, title: str, *content: Content) -> Element:
    """Make a box that stands out. A string in `content` becomes a paragraph."""
    return element(f"div.notice.{tone}", element("h3", *prose(title)), *paragraphs(content))


def empty(text: str, *content: Content) -> Element:
    return element("p.empty", *prose(text), *content)


def figures(values: Mapping[str, Content]) -> Element:
    """Show a few headline numbers side by side."""
    pairs = (element("div", element("dt", name), element("dd", v)) for name, v in values.items())
    return element("dl.figures", *pairs)


def meter(share: float, tone: str = "info") -> Element:
    """Draw a share as a bar. It is decoration, so the figure must stand beside it."""
    return element(
        f"svg.meter.{tone}",
        element("rect.rest", width="100%", height="100%", rx=2),
        element("rect", width=f"{min(1, max(0, share)):.1%}", height="100%", rx=2),
        aria_hidden="true",
    )


def share_with_meter(share: float, tone: str = "info") -> Element:
    return element("span.share", meter(share, tone), element("span", wording.percent(share)))


def table(columns: Sequence[TableColumn], rows: Iterable[Sequence[Content]]) -> Element:
    """Make a table. If a narrow screen cannot hold it, each row becomes a block with labels."""
    heads = (
        element(
            f"th.{c.kind}", link(c.href, c.title), scope="col", aria_sort=c.is_sorted and "other"
        )
        for c in columns
    )

    def row(cells: Sequence[Content]) -> Element:
        pairs = zip(columns, cells, strict=True)
        return element("tr", *(element(f"td.{c.kind}", x, data_label=c.title) for c, x in pairs))

    head, body = element("thead", element("tr", *heads)), element("tbody", *map(row, rows))
    room = sum(1 if column.kind else 2 for column in columns)
    tag = "div.table.many-columns" if room > _NARROW_ROOM else "div.table"
    return element(tag, element("table", head, body))


def config_diff(diff: str) -> Element:
    lines = (
        element(_DIFF_LINES.get(line[:1], "span"), line.expandtabs(4)) for line in diff.split("\n")
    )
    return element("pre.diff", *lines, tabindex=0)

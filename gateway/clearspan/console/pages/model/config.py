"""A model's config, and the changes to it and to its steps."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from ....render.history_wording import ChangeLine, change_lines
from ....render.html.components import card, config_diff, empty, link, moment, prose
from ....render.html.elements import element, preformatted
from ....tracing.schema import Document
from ...visit import Visit

_MAX_CHANGES = 20


def config_card(entry: Document | None) -> Element:
    if entry and entry.get("config"):
        return card("Config", preformatted(entry["config"]), id="config")
    return card("Config", empty("No config of it is known here."), id="config")


def changes_card(visit: Visit, changes: Sequence[Document]) -> Element:
    lines = change_lines(changes)[::-1]
    if not lines:
        return card("Changes", empty("Nothing changed in this time range."), id="changes")
    items = element("ul.attention", *(_item(visit, line) for line in lines[:_MAX_CHANGES]))
    note = f"These are the last {_MAX_CHANGES} of {len(lines):,}." if lines[_MAX_CHANGES:] else ""
    return card("Changes", items, id="changes", note=note)


def _item(visit: Visit, line: ChangeLine) -> Element:
    text, change = line
    when = link(visit.request_url(change["span_id"] or ""), moment(change["time_ns"]))
    diff = change.get("config_diff")
    return element(
        "li",
        element("p.dated", when, element("span", *prose(text))),
        config_diff(diff) if diff else None,
    )

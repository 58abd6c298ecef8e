"""The parts that `stats` and `why --model` share: changes, config diffs, and gaps in the answer."""

from collections.abc import Sequence

from ... import wording
from ...tracing.schema import Document
from ..history_wording import change_lines
from .page import TextPage

_MAX_LISTED = 8
_DIFF_STYLES = {"+": "green", "-": "red", "@": "dim"}


def add_changes(page: TextPage, changes: Sequence[Document]) -> None:
    lines = change_lines(changes)
    if lines:
        cut = f" (the last {_MAX_LISTED} of {len(lines)})" if len(lines) > _MAX_LISTED else ""
        page.heading(f"Changes{cut}")
    for text, change in lines[-_MAX_LISTED:]:
        page.paragraph(text, lead=(f"  {wording.clock(change['time_ns'])}  ", "dim"))


def add_config_diff(page: TextPage, diff: str, lead: str) -> None:
    for line in diff.split("\n"):
        page.paragraph((line.expandtabs(4), _DIFF_STYLES.get(line[:1], "")), lead=lead)


def add_gaps(page: TextPage, document: Document) -> None:
    for gap in document["incomplete"]:
        page.paragraph((f"This may be incomplete, because {gap}.", "yellow"))
        page.blank_line()

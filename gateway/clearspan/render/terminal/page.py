"""Lines for a terminal. Whatever goes in is text: never markup, and never a control character."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.text import Text

from ...text import printable

# A piece is plain text, a pair of text and style, or Rich's Text.
Piece = str | tuple[str, str] | Text

ID_STYLE = "cyan"
STATUS_STYLES = {
    "ok": "green",
    "flagged": "yellow",
    "error": "red",
    "cancelled": "magenta",
    "running": "blue",
}
SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold cyan"}
_TO_ASCII = str.maketrans("│├└─█░▏…·×▁▂▃▄▅▆▇µ", "||`-#.|~-x_.:-=+*u")  # noqa: RUF001
_MIN_BODY_COLUMNS = 20
_LABEL_COLUMNS = 9
_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(?:m?s|[KMG]iB|B)\b)")
# This stands in for a space that must not break a line. Rich breaks even at U+00A0.
_NO_BREAK = "\ue000"


def styled(*pieces: Piece) -> Text:
    """Join pieces into one Text, with control characters escaped."""
    text = Text()
    for piece in pieces:
        if isinstance(piece, Text):
            text.append_text(piece)
        elif isinstance(piece, str):
            text.append(printable(piece))
        else:
            text.append(printable(piece[0]), piece[1])
    return text


def cell(piece: Piece, width: int, *, right: bool = False) -> Text:
    """Pad or cut a piece to exactly `width` columns."""
    text = styled(piece)
    text.truncate(width, overflow="ellipsis")
    padding = " " * (width - text.cell_len)
    return styled(padding, text) if right else styled(text, padding)


def _wrapped(body: Text, console: Console, width: int) -> list[Text]:
    """Wrap text, keeping each number on the same line as its unit."""
    glued = body.copy()
    glued.plain = _BEFORE_UNIT.sub(_NO_BREAK, body.plain)
    lines = list(glued.wrap(console, width))
    for line in lines:
        line.plain = line.plain.replace(_NO_BREAK, " ")
    return lines


class _PageLine(NamedTuple):
    lead: Text
    body: Text
    # This replaces `lead` on further lines. It is None if the line must not wrap.
    hang: Text | None


class TextPage:
    """Lines of styled text, which are wrapped to the terminal's width when Rich prints them."""

    def __init__(self) -> None:
        self._lines: list[_PageLine] = []

    def paragraph(self, *body: Piece, lead: Piece = "", hang: Piece | None = None) -> None:
        """Add text that may wrap. `lead` starts its first line, and `hang` each further one.

        By default `hang` is blank space as wide as `lead`.
        """
        start = styled(lead)
        under = Text(" " * start.cell_len) if hang is None else styled(hang)
        self._lines.append(_PageLine(start, styled(*body), under))

    def faint(self, text: str, lead: str = "") -> None:
        """Add a dim paragraph, for what matters less than the rest of the page."""
        self.paragraph((text, "dim"), lead=lead)

    def row(self, *pieces: Piece) -> None:
        """Add a line that never wraps, because it is laid out already or will be copied."""
        self._lines.append(_PageLine(Text(), styled(*pieces), None))

    def blank_line(self) -> None:
        """Add an empty line, unless the page is empty or already ends with one."""
        if self._lines and (self._lines[-1].lead or self._lines[-1].body):
            self.row()

    def heading(self, title: str) -> None:
        self.blank_line()
        self.paragraph((title, "bold"))

    def labelled_facts(self, title: str, facts: Sequence[tuple[str, str]]) -> None:
        """Add facts beside their labels, if there are any. A label that repeats is shown once."""
        if facts:
            self.heading(title)
        previous = ""
        for label, fact in facts:
            shown = "" if label == previous else label
            self.paragraph(fact, lead=styled("  ", cell((shown, "dim"), _LABEL_COLUMNS)))
            previous = label

    def unwrapped(self) -> Text:
        return Text("\n").join(line.lead + line.body for line in self._lines)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for lead, body, hang in self._lines:
            parts = [body]
            if hang is not None and not options.no_wrap:
                room = options.max_width - lead.cell_len
                if body.cell_len > room:
                    room = min(room, options.max_width - hang.cell_len)
                    parts = _wrapped(body, console, max(_MIN_BODY_COLUMNS, room))
            for number, part in enumerate(parts):
                line = styled(hang if number and hang is not None else lead, part)
                line.rstrip()
                if options.ascii_only:
                    line.plain = line.plain.translate(_TO_ASCII)
                yield from line.render(console)
                yield Segment.line()

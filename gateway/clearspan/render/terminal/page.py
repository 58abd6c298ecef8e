"""Lines for a terminal. Whatever goes in is text: never markup, and never a control character."""

import re
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.text import Text

from ...text import printable

Piece = str | tuple[str, str] | Text  # text, or text and its style

ID_STYLE = "cyan"
STATUS_STYLES = {
    "ok": "green",
    "flagged": "yellow",
    "error": "red",
    "cancelled": "magenta",
    "running": "blue",
}
SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold cyan"}
_TO_ASCII = str.maketrans("│├└─█░▏…·×", "||`-#.|~-x")  # noqa: RUF001
_MIN_BODY_COLUMNS = 20
_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(?:m?s|[KMG]iB|B)\b)")
_GLUE = "\ue000"  # a space at which a line does not break; Rich breaks even at U+00A0


def styled(*pieces: Piece) -> Text:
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
    """Exactly `width` columns."""
    text = styled(piece)
    text.truncate(width, overflow="ellipsis")
    padding = " " * (width - text.cell_len)
    return styled(padding, text) if right else styled(text, padding)


def _wrapped(body: Text, console: Console, width: int) -> list[Text]:
    glued = body.copy()
    glued.plain = _BEFORE_UNIT.sub(_GLUE, body.plain)
    lines = list(glued.wrap(console, width))
    for line in lines:
        line.plain = line.plain.replace(_GLUE, " ")
    return lines


class _Line(NamedTuple):
    lead: Text
    body: Text
    hang: Text | None  # what stands in for `lead` on further lines. None if it must not wrap.


class Page:
    """Rich prints it. Long lines wrap under their own start, unless the console soft-wraps."""

    def __init__(self) -> None:
        self._lines: list[_Line] = []

    def say(self, *body: Piece, lead: Piece = "", hang: Piece | None = None) -> None:
        start = styled(lead)
        under = Text(" " * start.cell_len) if hang is None else styled(hang)
        self._lines.append(_Line(start, styled(*body), under))

    def row(self, *pieces: Piece) -> None:
        """A line that is laid out already, or that must survive being copied."""
        self._lines.append(_Line(Text(), styled(*pieces), None))

    def gap(self) -> None:
        if self._lines and (self._lines[-1].lead or self._lines[-1].body):
            self.row()

    def heading(self, title: str) -> None:
        self.gap()
        self.say((title, "bold"))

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

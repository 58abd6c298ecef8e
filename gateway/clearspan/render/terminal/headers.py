"""The lines that say which request a page is about."""

from ... import wording
from ...tracing.schema import Document
from ..outline import header_facts
from .page import ID_STYLE, STATUS_STYLES, Piece, TextPage

_OUTCOMES = {
    "ok": ("succeeded", "in"),
    "flagged": ("succeeded with a warning", "in"),
    "error": ("failed", "after"),
    "cancelled": ("was cancelled", "after"),
    "running": ("is still running", "after"),
}
_SUBJECTS = {"load": ("Load", "of"), "internal": ("Call", "to"), "event": ("Event", "in")}
_LINE_CHARS = 80


def add_header(page: TextPage, trace: Document) -> None:
    noun, preposition = _SUBJECTS.get(trace["kind"], ("Request", "to"))
    subject: list[Piece] = [f"{noun} ", (trace["span_id"], ID_STYLE)]
    if trace["model"]:
        subject += [f" {preposition} ", (trace["model"], "bold")]
    if trace["kind"] == "event":
        page.paragraph(*subject, " was part of no request.")
    else:
        outcome, joint = _OUTCOMES[trace["status"]]
        took = f" {joint} {wording.duration(trace['duration_ns'])}."
        page.paragraph(*subject, " ", (outcome, f"bold {STATUS_STYLES[trace['status']]}"), took)
    lines = [wording.clock(trace["start_ns"])]
    for fact in (*header_facts(trace), f"trace {trace['trace_id']}"):
        joined = f"{lines[-1]} · {fact}"
        lines[-1:] = [joined] if len(joined) <= _LINE_CHARS else [lines[-1], fact]
    for line in lines:
        page.faint(line)
    if more := trace["more_matches"]:
        others = wording.counted(more, "other request")
        page.faint(f"That ID also names {others}. Failed ones come first, then the newest.")


def add_next_steps(page: TextPage, purposes: dict[str, str], flags: str) -> None:
    """Add commands to paste, each with its purpose. `flags` says where they read from."""
    page.heading("Next")
    commands = {f"  clearspan {words}": purpose for words, purpose in purposes.items()}
    column = max(map(len, commands))
    for command, purpose in commands.items():
        if not flags:
            page.row(command.ljust(column), (f"  # {purpose}", "dim"))
        else:  # With the flags, the purpose would not fit on the line.
            page.row(command, "" if command.split()[1] == "explain" else (flags, "dim"))

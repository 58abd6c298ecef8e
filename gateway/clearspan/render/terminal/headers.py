"""The two ends of a page: which request it is about, and which commands to run next."""

from ... import wording
from ...tracing.schema import Document
from ..outline import header_facts, more_matches_note, outcome_words, subject_words
from .page import ID_STYLE, STATUS_STYLES, Piece, TextPage

_LINE_CHARS = 80


def add_header(page: TextPage, trace: Document) -> None:
    noun, preposition = subject_words(trace)
    subject: list[Piece] = [f"{noun} ", (trace["span_id"], ID_STYLE)]
    if trace["model"]:
        subject += [f" {preposition} ", (trace["model"], "bold")]
    if trace["kind"] == "event":
        page.paragraph(*subject, " was part of no request.")
    else:
        outcome, took = outcome_words(trace)
        page.paragraph(
            *subject, " ", (outcome, f"bold {STATUS_STYLES[trace['status']]}"), f" {took}."
        )
    lines = [wording.clock(trace["start_ns"])]
    for fact in (*header_facts(trace), f"trace {trace['trace_id']}"):
        joined = f"{lines[-1]} · {fact}"
        lines[-1:] = [joined] if len(joined) <= _LINE_CHARS else [lines[-1], fact]
    for line in lines:
        page.faint(line)
    if trace["more_matches"]:
        page.faint(more_matches_note(trace))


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

"""Keeps the text of the model's files as it was when they were imported.

A file may be edited in place while a worker still runs the old code. `linecache` would then quote
the new file's line beside the old code's line number.
"""

from importlib.util import decode_source

_lines_by_file: dict[str, list[str]] = {}


def remember_source(file: str, source: bytes) -> None:
    """Record the bytes from which a module is being compiled."""
    try:
        lines = decode_source(source).split("\n")
    except (SyntaxError, UnicodeError):  # The compiler reports a bad encoding, with its line.
        lines = []
    # After a second import with other text, a line number could refer to either version.
    if _lines_by_file.setdefault(file, lines) != lines:
        _lines_by_file[file] = []


def loaded_line(file: str, line: int) -> str:
    """Return a line of the code that was imported, or "" if its text is not known."""
    lines = _lines_by_file.get(file, [])
    return lines[line - 1].strip() if 0 < line <= len(lines) else ""

"""Finds the model's own line in a stack or an exception."""

import dis
import functools
import linecache
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

from msgspec.structs import replace

from ..findings.finding import MAX_TRACEBACK_CHARS, Finding, clip
from ..findings.places import Place, is_models_file, show_file, show_place
from .snapshots import StackSnapshot


class Places:
    """Finds lines in the files of one model, and shows them without the server's paths."""

    def __init__(self, directory: str, label: str) -> None:
        self._directory = directory
        self._label = label
        self.is_model_file = functools.cache(lambda file: is_models_file(file, directory))

    def show(self, place: Place | None) -> str:
        """Return a place as `file:line`, or "" if there is none."""
        # A file's name need not be valid Unicode, and `clip` makes it fit for a frame.
        return clip(show_place(place, self._directory, self._label), 1000) if place else ""

    def show_file(self, file: Path) -> str:
        return show_file(str(file), self._directory, self._label)

    def point(self, finding: Finding, place: Place | None) -> Finding:
        """Return a copy of the finding that names this line and quotes it."""
        if place is None:
            return finding
        source = clip(linecache.getline(*place).strip(), 300)
        return replace(finding.with_context(where=self.show(place)), source=source)

    def blame(self, finding: Finding, error: BaseException) -> Finding:
        """Return a copy of the finding that points at the line that raised, with the traceback."""
        root = root_cause(error)
        context = {"exception": type(error).__name__}
        if root is not error:
            context["root_cause"] = summarize(root)
            if wrapped_at := self.raised_at(error):
                context["wrapped_at"] = self.show(wrapped_at)
        finding = replace(finding.with_context(**context), traceback=_format_traceback(error))
        return self.point(finding, self.raised_at(root) or self.raised_at(error))

    def raised_at(self, error: BaseException) -> Place | None:
        """Return the model's innermost line in an exception's traceback."""
        if isinstance(error, SyntaxError) and self.is_model_file(error.filename or ""):
            return (error.filename or "", error.lineno or 1)
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        return self._first_of_model((frame.f_code.co_filename, line) for frame, line in frames)

    def caller(self) -> Place | None:
        """Return the model's innermost line on the calling thread's stack."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if self.is_model_file(frame.f_code.co_filename):
                return (frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return None

    def in_snapshot(self, stack: StackSnapshot) -> Place | None:
        """Return the model's innermost line in the stack of another thread or of a task."""
        return self._first_of_model((each.code.co_filename, each.line) for each in reversed(stack))

    def _first_of_model(self, places: Iterable[Place]) -> Place | None:
        return next((place for place in places if self.is_model_file(place[0])), None)


def is_our_own(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("clearspan_engines")


def root_cause(error: BaseException) -> BaseException:
    """Return the start of a `raise ... from` chain, or the first member of an exception group."""
    for _ in range(32):  # A chain of causes can be circular.
        members = getattr(error, "exceptions", None)
        cause = members[0] if isinstance(members, tuple) and members else _cause_of(error)
        if not isinstance(cause, BaseException):
            break
        error = cause
    return error


def _cause_of(error: BaseException) -> BaseException | None:
    """Return what an exception wraps. A `raise` in an `except` wraps even without `from`."""
    caught, last = error.__context__, error.__traceback__
    if error.__suppress_context__ or caught is None or caught.__traceback__ is None or last is None:
        return error.__cause__
    while last.tb_next:
        last = last.tb_next
    # This test comes first, because a frame from Cython may have no bytecode.
    if last.tb_frame is not caught.__traceback__.tb_frame:
        return None
    is_raise = last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return caught if is_raise else None


def summarize(error: BaseException) -> str:
    """Describe an exception as `KeyError: 'formula'`, followed by its root cause if it has one."""
    try:
        text = clip(str(error), 1500)
    except Exception:
        text = "(its __str__ raised)"
    summary = f"{type(error).__name__}: {text}" if text else type(error).__name__
    root = root_cause(error)
    if root is error or root_cause(root) is not root:
        return summary
    return f"{summary} (caused by {summarize(root)})"


def _format_traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and is_our_own(frames.tb_frame):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames or error.__traceback__))
    return clip(text[-MAX_TRACEBACK_CHARS:], MAX_TRACEBACK_CHARS)

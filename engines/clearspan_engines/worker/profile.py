"""A call's profile: the stacks that were sampled while it ran, with the time that each stands for.

A profile is cumulative, so each event that is made from it replaces the one before. Its size is
bounded however long the call runs. Past a limit, a stack is cut down to the model's own line, so
the time of each line stays right. docs/profiles.md describes the event.
"""

from __future__ import annotations

import re
from collections import defaultdict
from copy import copy
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from ..findings.finding import clip
from ..protocol.events import Event
from .loaded_source import loaded_line
from .places import Places

_MAX_KEPT_STACKS = 256
_MAX_SENT_STACKS = 48
_MAX_SENT_FRAMES = 160
_MAX_SENT_LINES = 24  # This bounds the stacks that are cut down to one line.
_MAX_TEXT_CHARS = 120
_INSTALL_FOLDER = re.compile(r".*/(?:(?:site|dist)-packages/|python3\.\d+/|(?=clearspan_engines/))")
_BLS_FUNCTIONS = ("exec", "async_exec", "__next__")


class StackFrame(NamedTuple):
    """One level of a stack. It names a line of code, and holds none of its values."""

    file: str
    line: int
    function: str
    is_model_file: bool


Stack = tuple[StackFrame, ...]  # The outermost frame is first.


class Times(Struct, gc=False):
    """The time that a stack stands for. Every other time here is a part of `wall_ns`.

    The thread ran for `cpu_ns`, and was ready to run but had no core for `runnable_ns`. During
    `other_cpu_ns` it waited while other code of this process ran. `shared_thread_ns` was sampled
    on a thread that serves many requests. `inferred_ns` passed while the sampler could not get the
    GIL, and may belong to any line from `first_line` to `last_line`.
    """

    wall_ns: int = 0
    cpu_ns: int = 0
    runnable_ns: int = 0
    other_cpu_ns: int = 0
    shared_thread_ns: int = 0
    inferred_ns: int = 0
    first_line: int = 0
    last_line: int = 0

    def add(self, other: Times) -> None:
        self.wall_ns += other.wall_ns
        self.cpu_ns += other.cpu_ns
        self.runnable_ns += other.runnable_ns
        self.other_cpu_ns += other.other_cpu_ns
        self.shared_thread_ns += other.shared_thread_ns
        if other.inferred_ns:
            self.inferred_ns += other.inferred_ns
            self.first_line = min(self.first_line or other.first_line, other.first_line)
            self.last_line = max(self.last_line, other.last_line)


# One sample of a batch has an entry for each thread or task that shares its time.
StackSample = list[tuple[Stack, Times]]


class Profile:
    """Sums samples by stack. Only the sampler adds to it, and any thread may make its event."""

    def __init__(self, start_ns: int) -> None:
        self.start_ns = start_ns
        self.samples = 0
        self.wall_ns = 0
        self.published_ns = 0  # The gateway has been sent this much of `wall_ns`.
        self.is_shared = False
        self._stacks: defaultdict[Stack, Times] = defaultdict(Times)

    def add(self, sample: StackSample) -> None:
        """Add the times of one sample to the totals of its stacks."""
        for stack, times in sample:
            if len(self._stacks) >= _MAX_KEPT_STACKS and stack not in self._stacks:
                stack = _innermost_model_frame(stack)
            self._stacks[stack].add(times)
            self.wall_ns += times.wall_ns
        self.samples += 1

    def copy(self) -> Profile:
        duplicate = copy(self)
        stacks = {stack: copy(times) for stack, times in self._stacks.copy().items()}
        duplicate._stacks = defaultdict(Times, stacks)
        return duplicate

    def event(self, places: Places) -> Event | None:
        """Return the `profile` event, or None if no sample found a line of the model's."""
        stacks = _hottest_first(self._stacks.copy())
        lines: defaultdict[tuple[str, int], Times] = defaultdict(Times)
        for stack, times in stacks:
            for frame in _innermost_model_frame(stack):
                lines[frame.file, frame.line].add(times)
        if not lines:
            return None
        hottest = max(lines, key=lambda place: lines[place].wall_ns)
        indexes: dict[StackFrame, int] = {}
        documents = [_stack_document(stack, times, indexes) for stack, times in _bounded(stacks)]
        attributes = {
            "where": places.show(hottest),
            "where_ns": lines[hottest].wall_ns,
            "where_cpu_ns": lines[hottest].cpu_ns,
            "samples": self.samples,
            "wall_ns": sum(times.wall_ns for _, times in stacks),
            "frames": [_frame_document(frame, places) for frame in indexes],
            "stacks": documents,
        }
        return Event(self.start_ns, "profile", attributes, self.is_shared)


def _innermost_model_frame(stack: Stack) -> Stack:
    """Cut a stack down to the model's innermost frame, or to nothing if it has none."""
    return next(((frame,) for frame in reversed(stack) if frame.is_model_file), ())


def _hottest_first(stacks: dict[Stack, Times]) -> list[tuple[Stack, Times]]:
    return sorted(stacks.items(), key=lambda item: -item[1].wall_ns)


def _bounded(stacks: list[tuple[Stack, Times]]) -> list[tuple[Stack, Times]]:
    """Keep the hottest stacks whole. Of the others keep the model's line, or only the time."""
    kept: defaultdict[Stack, Times] = defaultdict(Times)
    cut: defaultdict[Stack, Times] = defaultdict(Times)
    frames: set[StackFrame] = set()
    for stack, times in stacks:
        if len(kept) < _MAX_SENT_STACKS and len(frames.union(stack)) <= _MAX_SENT_FRAMES:
            frames.update(stack)
            kept[stack].add(times)
        else:
            cut[_innermost_model_frame(stack)].add(times)
    for rank, (stack, times) in enumerate(_hottest_first(cut)):
        kept[stack if rank < _MAX_SENT_LINES else ()].add(times)
    return _hottest_first(kept)


def _stack_document(stack: Stack, times: Times, indexes: dict[StackFrame, int]) -> dict[str, Any]:
    """Describe a stack, and give each frame that is new the next index in `indexes`."""
    document: dict[str, Any] = {
        "frames": [indexes.setdefault(frame, len(indexes)) for frame in stack],
        "wall_ns": times.wall_ns,
        "cpu_ns": times.cpu_ns,
    }
    document |= {name: value for name, value in asdict(times).items() if value}
    if stack and _is_bls_call(stack[-1]):
        document["bls"] = True
    return document


def _is_bls_call(frame: StackFrame) -> bool:
    in_api = "/clearspan_engines/python/pb_utils/" in frame.file
    return in_api and frame.function.rpartition(".")[2] in _BLS_FUNCTIONS


def _frame_document(frame: StackFrame, places: Places) -> dict[str, Any]:
    function = clip(frame.function.removeprefix("TritonPythonModel."), _MAX_TEXT_CHARS)
    if not frame.is_model_file:
        file = clip(_INSTALL_FOLDER.sub("", frame.file)[-_MAX_TEXT_CHARS:], _MAX_TEXT_CHARS)
        return {"file": file, "line": frame.line, "function": function}
    return {
        "file": places.show((frame.file, frame.line)).rpartition(":")[0],
        "line": frame.line,
        "function": function,
        "own": True,
        "source": clip(loaded_line(frame.file, frame.line), _MAX_TEXT_CHARS),
    }

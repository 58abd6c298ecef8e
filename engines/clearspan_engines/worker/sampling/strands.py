"""Reads the stacks of the threads and tasks that work for a batch. Each of them is a *strand*.

A batch's time passes once, however many strands it has. So a sample goes to the strands that best
explain why the batch is not finished. If `execute` waits for a pool's job, that is the job.
"""

import gc
import sys
import threading
from collections.abc import Callable, Iterable
from enum import IntEnum
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from ..ledger import Ledger
from ..places import Places, awaiting_frames
from ..profile import Stack, StackFrame
from ..state import TrackedFuture, WorkerBatch, WorkerState
from .held_gil import Suspects, has_just_begun, suspects

_MAX_STRANDS = 16
_MAX_MODEL_FRAMES = 24
_MAX_LIBRARY_FRAMES = 24
_GAP = StackFrame("", 0, "<frames left out>", False)
_OUR_FOLDER = f"{Path(__file__).parents[2]}/"
_HOOKS_FOLDER = f"{_OUR_FOLDER}worker/instrument/"
_SYNCHRONIZATION_FILES = (
    *("/threading.py", "/queue.py", "/futures/_base.py", "/asyncio/tasks.py"),
    *("/asyncio/threads.py", "/asyncio/locks.py", "/asyncio/queues.py", "/asyncio/taskgroups.py"),
)
_RawStack = list[tuple[FrameType, int]]  # These are frames and their lines, outermost first.


class Rank(IntEnum):
    """How well a strand explains its batch's time, from worst to best."""

    OUTSIDE_MODEL = 0
    WAITS_FOR_OTHERS = 1
    QUEUED = 2
    WAITS = 3
    RUNS = 4


class Strand(NamedTuple):
    """A thread or a task at one moment. `thread` is 0 unless it is on a thread at that moment.

    `inferred` is the stack to blame, with its suspects, if this turns out to have held the GIL.
    """

    stack: Stack
    rank: Rank
    thread: int = 0
    is_shared: bool = False
    inferred: tuple[Stack, Suspects] | None = None


def current_frames() -> dict[int, FrameType]:
    """Return the innermost frame of each thread."""
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return sys._current_frames()
    # Python 3.11 allocates here while it holds the lock on its list of threads. A collection
    # could then run a finalizer that needs the same lock.
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def best_strands(strands: list[Strand], is_running: Callable[[int], bool]) -> list[Strand]:
    """Pick the strands that share a sample's time. They come oldest first."""
    ranks = [Rank.RUNS if s.stack and is_running(s.thread) else s.rank for s in strands]
    best = max(ranks, default=Rank.OUTSIDE_MODEL)
    chosen = [strand for strand, rank in zip(strands, ranks, strict=True) if rank == best]
    # Where all wait for one another, the older usually wait for the newest.
    return chosen if best > Rank.WAITS_FOR_OTHERS else chosen[-1:]


class StrandReader:
    """Reads strands from the threads' frames at one moment, and keeps none of the frames."""

    def __init__(self, state: WorkerState, ledger: Ledger, places: Places) -> None:
        self._state, self._ledger, self._is_models = state, ledger, places.is_models

    def read(self, batch: WorkerBatch, frames: dict[int, FrameType], held: bool) -> list[Strand]:
        """Return a batch's own strands. With `held`, also infer which lines held the GIL."""
        # A pool starts its jobs in order, so the oldest futures are the ones that run.
        futures = list(islice(batch.live.copy().values(), _MAX_STRANDS))
        strands = [self._of_future(future, frames, held) for future in futures]
        if batch is self._state.executing:
            main = threading.main_thread().ident or 0
            strands.insert(0, self._of_thread(main, frames, None, held))
        # A task that is running is also on the stack of the thread that runs its event loop.
        return list({strand.thread or id(strand): strand for strand in strands}.values())

    def read_shared(self, frames: dict[int, FrameType], held: bool) -> list[Strand]:
        """Return the threads that send responses for batches other than their own, if busy."""
        live = self._ledger.live.copy().values()
        shared = (f for f in live if any(call not in f.calls for call in f.served))
        strands = (self._of_future(f, frames, held) for f in islice(shared, _MAX_STRANDS))
        return [s._replace(is_shared=True) for s in strands if s.rank > Rank.WAITS_FOR_OTHERS]

    def _of_future(self, future: TrackedFuture, frames: dict[int, FrameType], held: bool) -> Strand:
        if future.state == "created":
            stack = _origin(future, "queued ")
            return Strand(stack, Rank.QUEUED if stack else Rank.OUTSIDE_MODEL)
        coroutine = future.coroutine()
        if coroutine is None or getattr(coroutine, "cr_running", False):
            return self._of_thread(future.thread_id, frames, future, held)
        stack = self._trimmed(list(awaiting_frames(coroutine)), future)
        # A task that stops in the model's own frame awaits a bare future, such as another task.
        is_bare = bool(stack) and stack[-1].is_models
        return Strand(stack, Rank.WAITS_FOR_OTHERS if is_bare else _rank_of(stack))

    def _of_thread(
        self, thread: int, frames: dict[int, FrameType], future: TrackedFuture | None, held: bool
    ) -> Strand:
        root = getattr(future.coroutine(), "cr_frame", None) if future else None
        raw = _walk(frames.get(thread), root)
        stack = self._trimmed(raw, future)
        inferred = self._inferred(raw, future) if held else None
        return Strand(stack, _rank_of(stack), thread, inferred=inferred)

    def _inferred(
        self, raw: _RawStack, future: TrackedFuture | None
    ) -> tuple[Stack, Suspects] | None:
        """Work out where a thread was while it held the GIL, from where it stopped."""
        has_run = not (len(raw) > 1 and has_just_begun(raw[-1][0]))
        raw = raw if has_run else raw[:-1]
        if raw and self._is_models((frame := raw[-1][0]).f_code.co_filename):
            found = suspects(frame.f_code, max(0, frame.f_lasti), has_run=has_run)
            return self._trimmed([*raw[:-1], (frame, found.line)], future), found
        # It stopped inside a library, so the model's line that called the library is certain.
        stack = self._trimmed(raw, future)
        line = next((each.line for each in reversed(stack) if each.is_models), 0)
        return (stack, Suspects(line, line, line)) if stack else None

    def _trimmed(self, raw: _RawStack, future: TrackedFuture | None) -> Stack:
        """Make a stack that starts in the model's code and ends at any entry to the worker's."""
        own = [i for i, (frame, _) in enumerate(raw) if self._is_models(frame.f_code.co_filename)]
        if own:
            upper, lower = self._frames(raw[own[0] : own[-1] + 1]), raw[own[-1] + 1 :]
        elif future is not None and future.place is not None:
            # The model handed a library's function to a thread or a loop.
            starts = [i for i, (f, _) in enumerate(raw) if f.f_code.co_name == "run_tracked"]
            upper, lower = _origin(future), raw[starts[-1] + 1 :] if starts else raw
        else:
            return ()
        below = self._frames(lower)
        ours = (i for i, frame in enumerate(below) if frame.file.startswith(_OUR_FOLDER))
        below = below[: next(ours, len(below)) + 1]
        return _abridged(upper, _MAX_MODEL_FRAMES) + _abridged(below, _MAX_LIBRARY_FRAMES)

    def _frames(self, raw: Iterable[tuple[FrameType, int]]) -> Stack:
        """Describe frames, without those of the hooks that the worker puts around libraries."""
        described = []
        for frame, line in raw:
            code = frame.f_code
            file, name = code.co_filename, getattr(code, "co_qualname", code.co_name)
            if not file.startswith(_HOOKS_FOLDER):
                described.append(StackFrame(file, line or 0, name, self._is_models(file)))
        return tuple(described)


def _walk(frame: FrameType | None, root: FrameType | None) -> _RawStack:
    raw = []
    while frame is not None:
        raw.append((frame, frame.f_lineno))
        frame = None if frame is root else frame.f_back
    return raw[::-1]


def _origin(future: TrackedFuture, prefix: str = "") -> Stack:
    """Make a stack of the model's line that made a future."""
    name = f"<{prefix}{future.kind} {future.name}>"
    return (StackFrame(*future.place, name, True),) if future.place else ()


def _abridged(stack: Stack, limit: int) -> Stack:
    outer = limit // 3
    return stack if len(stack) <= limit else (*stack[:outer], _GAP, *stack[outer + 1 - limit :])


def _rank_of(stack: Stack) -> Rank:
    if not stack:
        return Rank.OUTSIDE_MODEL
    last = stack[-1]
    if last.is_models:
        return Rank.WAITS
    is_idle_loop = last.file.endswith("/selectors.py") and "/asyncio/" in stack[-2].file
    synchronizes = last.file.endswith(_SYNCHRONIZATION_FILES) and last.function != "sleep"
    return Rank.WAITS_FOR_OTHERS if is_idle_loop or synchronizes else Rank.WAITS

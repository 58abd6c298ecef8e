"""Reads the stacks of the threads and tasks that work for a batch, and ranks them.

A batch's time passes once, however many threads and tasks it has. So a sample goes to the stacks
that best explain why the batch is not finished. If `execute` waits for a pool's job, that is the
job's stack.
"""

import threading
from collections.abc import Callable, Iterable
from enum import IntEnum
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ..ledger import Ledger
from ..places import Places
from ..profile import Stack, StackFrame
from ..snapshots import StackSnapshot, snapshot_task, snapshot_threads
from ..state import TrackedFuture, WorkerBatch, WorkerState
from .held_gil import infer_gil_holder

_MAX_FUTURES_PER_BATCH = 16
_MAX_MODEL_FRAMES = 24
_MAX_LIBRARY_FRAMES = 24
_GAP = StackFrame("", 0, "<frames left out>", False)
_OUR_FOLDER = f"{Path(__file__).parents[2]}/"
_HOOKS_FOLDER = f"{_OUR_FOLDER}worker/instrument/"
_SYNCHRONIZATION_FILES = (
    *("/threading.py", "/queue.py", "/futures/_base.py", "/asyncio/tasks.py"),
    *("/asyncio/threads.py", "/asyncio/locks.py", "/asyncio/queues.py", "/asyncio/taskgroups.py"),
)


class Rank(IntEnum):
    """How well a stack explains its batch's time, from worst to best."""

    OUTSIDE_MODEL = 0  # The stack has no line of the model's.
    WAITS_FOR_OTHERS = 1  # It waits for another thread or task of this worker.
    QUEUED = 2  # It is a job or a task that has not started.
    WAITS = 3  # It waits for something else, such as I/O or a timer.
    RUNS = 4


class InferredStack(NamedTuple):
    """The stack to blame if a thread held the GIL, and the range of lines that may be the cause."""

    stack: Stack
    first_line: int
    last_line: int


class ObservedStack(NamedTuple):
    """The stack of one thread or task at the moment of a sample.

    `thread_id` is 0 for a suspended task and a queued job. `is_shared` marks a thread that serves
    many batches. `inferred` is set only if some thread kept the sampler from the GIL.
    """

    stack: Stack
    rank: Rank
    thread_id: int = 0
    is_shared: bool = False
    inferred: InferredStack | None = None


def best_stacks(
    observed: list[ObservedStack], is_running: Callable[[int], bool]
) -> list[ObservedStack]:
    """Pick the stacks that share a sample's time. `observed` must be in order, oldest first."""
    ranks = [Rank.RUNS if o.stack and is_running(o.thread_id) else o.rank for o in observed]
    best = max(ranks, default=Rank.OUTSIDE_MODEL)
    chosen = [each for each, rank in zip(observed, ranks, strict=True) if rank == best]
    # Where all wait for one another, the older usually wait for the newest.
    return chosen if best > Rank.WAITS_FOR_OTHERS else chosen[-1:]


class StackReader:
    """Finds each batch's threads and tasks, and trims their stacks to what concerns the model."""

    def __init__(self, state: WorkerState, ledger: Ledger, places: Places) -> None:
        self._state, self._ledger, self._is_model_file = state, ledger, places.is_model_file

    def read(
        self, batches: Iterable[WorkerBatch], *, gil_was_held: bool
    ) -> dict[WorkerBatch, list[ObservedStack]]:
        """Return each batch's stacks. With `gil_was_held`, also infer which lines held the GIL."""
        # A pool starts its jobs in order, so the oldest futures are the ones that run.
        futures = {b: list(islice(b.live.copy().values(), _MAX_FUTURES_PER_BATCH)) for b in batches}
        main, executing = threading.main_thread().ident or 0, self._state.executing
        threads = snapshot_threads({main, *(f.thread_id for f in chain(*futures.values()))})
        stacks = {}
        for batch, own in futures.items():
            observed = [self._of_future(future, threads, gil_was_held) for future in own]
            if batch is executing:
                observed.insert(0, self._of_thread(main, threads[main], None, gil_was_held))
            # A task that is running is also on the stack of the thread that runs its event loop.
            stacks[batch] = list({each.thread_id or id(each): each for each in observed}.values())
        # A batch with no code of its own running has been handed to a thread that serves many.
        shared = [] if all(stacks.values()) else self._read_shared(gil_was_held)
        return {batch: own or shared for batch, own in stacks.items()}

    def _read_shared(self, gil_was_held: bool) -> list[ObservedStack]:
        """Return the stacks of busy threads that respond for batches other than their own."""
        live = self._ledger.live.copy().values()
        shared = (f for f in live if any(call not in f.calls for call in f.served))
        futures = list(islice(shared, _MAX_FUTURES_PER_BATCH))
        threads = snapshot_threads(future.thread_id for future in futures)
        observed = (self._of_future(future, threads, gil_was_held) for future in futures)
        return [o._replace(is_shared=True) for o in observed if o.rank > Rank.WAITS_FOR_OTHERS]

    def _of_future(
        self, future: TrackedFuture, threads: dict[int, StackSnapshot], gil_was_held: bool
    ) -> ObservedStack:
        if future.state == "created":
            stack = _origin(future, "queued ")
            return ObservedStack(stack, Rank.QUEUED if stack else Rank.OUTSIDE_MODEL)
        task = snapshot_task(future.task)
        if task.is_suspended:
            stack = self._trimmed(task.stack, future)
            # A task that stops in the model's own frame awaits a bare future, such as another task.
            is_bare = bool(stack) and stack[-1].is_model_file
            return ObservedStack(stack, Rank.WAITS_FOR_OTHERS if is_bare else _rank_of(stack))
        frames = threads.get(future.thread_id, [])
        if task.stack:  # The frames outside a task's coroutine belong to its event loop.
            starts = (i for i, frame in enumerate(frames) if frame.code is task.stack[0].code)
            frames = frames[next(starts, 0) :]
        return self._of_thread(future.thread_id, frames, future, gil_was_held)

    def _of_thread(
        self,
        thread_id: int,
        frames: StackSnapshot,
        future: TrackedFuture | None,
        gil_was_held: bool,
    ) -> ObservedStack:
        stack = self._trimmed(frames, future)
        inferred = self._infer_stack(frames, future) if gil_was_held and stack else None
        return ObservedStack(stack, _rank_of(stack), thread_id, inferred=inferred)

    def _infer_stack(
        self, frames: StackSnapshot, future: TrackedFuture | None
    ) -> InferredStack | None:
        """Return the stack to blame, should the clocks show that this thread held the GIL."""
        if not frames:
            return None
        holder = infer_gil_holder(frames)
        stack = self._trimmed(holder.stack, future)
        if self._is_model_file(holder.stack[-1].code.co_filename):
            return InferredStack(stack, holder.first_line, holder.last_line)
        # The thread stopped inside a library, so the only suspect is the line that called it.
        line = next((frame.line for frame in reversed(stack) if frame.is_model_file), 0)
        return InferredStack(stack, line, line) if stack else None

    def _trimmed(self, frames: StackSnapshot, future: TrackedFuture | None) -> Stack:
        """Keep the frames from the model's outermost one down to the first of the worker's own."""
        own = [i for i, frame in enumerate(frames) if self._is_model_file(frame.code.co_filename)]
        if own:
            upper, lower = self._describe(frames[own[0] : own[-1] + 1]), frames[own[-1] + 1 :]
        elif future is not None and future.place is not None:
            # The model handed a library's function to a thread or a loop.
            starts = [i for i, frame in enumerate(frames) if frame.code.co_name == "run_tracked"]
            upper, lower = _origin(future), frames[starts[-1] + 1 :] if starts else frames
        else:
            return ()
        below = self._describe(lower)
        ours = (i for i, frame in enumerate(below) if frame.file.startswith(_OUR_FOLDER))
        below = below[: next(ours, len(below)) + 1]
        return _abridged(upper, _MAX_MODEL_FRAMES) + _abridged(below, _MAX_LIBRARY_FRAMES)

    def _describe(self, frames: StackSnapshot) -> Stack:
        """Describe frames, without those of the hooks that the worker puts around libraries."""
        described = []
        for code, line, _ in frames:
            file, name = code.co_filename, getattr(code, "co_qualname", code.co_name)
            if not file.startswith(_HOOKS_FOLDER):
                described.append(StackFrame(file, line, name, self._is_model_file(file)))
        return tuple(described)


def _origin(future: TrackedFuture, prefix: str = "") -> Stack:
    """Return a stack of one frame: the model's line that created the future."""
    name = f"<{prefix}{future.kind} {future.name}>"
    return (StackFrame(*future.place, name, True),) if future.place else ()


def _abridged(stack: Stack, limit: int) -> Stack:
    outer = limit // 3
    return stack if len(stack) <= limit else (*stack[:outer], _GAP, *stack[outer + 1 - limit :])


def _rank_of(stack: Stack) -> Rank:
    if not stack:
        return Rank.OUTSIDE_MODEL
    last = stack[-1]
    if last.is_model_file:
        return Rank.WAITS
    is_idle_loop = last.file.endswith("/selectors.py") and "/asyncio/" in stack[-2].file
    synchronizes = last.file.endswith(_SYNCHRONIZATION_FILES) and last.function != "sleep"
    return Rank.WAITS_FOR_OTHERS if is_idle_loop or synchronizes else Rank.WAITS

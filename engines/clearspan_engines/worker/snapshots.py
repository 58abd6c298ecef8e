"""Copies the stacks of other threads and of tasks, without keeping the model's objects alive.

A reference to a frame keeps its local variables alive after its function has returned. If the model
ran on while another thread held one, an array could outlive its function, so that closing the mmap
under it fails, and a `__del__` could run on the wrong thread. A task, a coroutine and an awaited
future likewise keep their results and variables alive.

So this module takes those references, copies from them and drops them without releasing the GIL.
CPython takes the GIL from a thread only between bytecode instructions, at places that vary with the
version. Here no bytecode runs at all: each step is a lazy iterator over functions written in C, and
one C call consumes them all. A `for` loop, a lambda or a comprehension in a step would undo that.

An audit hook written in Python still runs bytecode in a step, and a free-threaded build has no GIL.
"""

import gc
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from itertools import chain, compress, starmap
from operator import attrgetter, itemgetter, methodcaller, not_
from types import AsyncGeneratorType, CodeType, CoroutineType, FrameType
from typing import Any, NamedTuple


class FrameSnapshot(NamedTuple):
    """Where a frame was. `offset` is that of its current instruction in the bytecode."""

    code: CodeType
    line: int
    offset: int


StackSnapshot = list[FrameSnapshot]  # The outermost frame is first.


class TaskSnapshot(NamedTuple):
    """A task's coroutine and, if it is suspended, the chain of those that it awaits.

    The rest of a running task's stack is on its thread.
    """

    stack: StackSnapshot
    is_running: bool = False
    is_suspended: bool = False


def _async_step_type() -> type:
    """Return the type of what `async for` awaits, which the `types` module does not name."""

    async def generator() -> AsyncIterator[None]:
        yield

    step: Any = anext(generator())
    step.close()  # Python warns about one that is neither awaited nor closed.
    return type(step)


_copy_frame = attrgetter("f_code", "f_lineno", "f_lasti")
_FRAME_ATTRIBUTES: dict[type, str] = {CoroutineType: "cr_frame", AsyncGeneratorType: "ag_frame"}
# These lead from each link in a chain of awaits to the next. They are partials so that
# `partial.__call__` can call them from C, since Python 3.10 has no `operator.call`.
_NEXT_LINK: dict[type, Any] = {
    CoroutineType: partial(attrgetter("cr_await")),
    AsyncGeneratorType: partial(attrgetter("ag_await")),
    # This type does not expose its generator, which is the first in its list of referents.
    _async_step_type(): partial(gc.get_referents),
    list: partial(itemgetter(0)),
}


def snapshot_threads(thread_ids: Iterable[int]) -> dict[int, StackSnapshot]:
    """Return the stacks of these threads at one moment. A thread that has ended has no frames."""
    innermost: dict[int, FrameType] = {}
    frames: list[FrameType] = []
    copies: dict[int, list[Any]] = {thread_id: [] for thread_id in thread_ids}
    steps: list[Iterator[Any]] = [map(innermost.update, _lazy(sys._current_frames))]
    for thread_id, copied in copies.items():
        steps += (
            map(frames.append, filter(None, _lazy(innermost.get, thread_id))),
            # The list grows while it is read, so this follows `f_back` to the outermost frame.
            map(frames.append, filter(None, map(attrgetter("f_back"), frames))),
            map(copied.append, map(_copy_frame, frames)),
            _lazy(frames.clear),
        )
    _run_atomically(steps, cleanup=[frames.clear, innermost.clear])
    return {thread_id: _as_stack(reversed(copied)) for thread_id, copied in copies.items()}


def snapshot_task(task_ref: Callable[[], Any] | None) -> TaskSnapshot:
    """Return the state of the task behind a weak reference. With no task, the stack is empty."""
    if task_ref is None:
        return TaskSnapshot([])
    links: list[Any] = []
    running: list[bool] = []
    copied: list[Any] = []

    def for_each_link(table: dict[type, Any]) -> Iterator[Any]:
        return map(table.get, map(type, links))

    coroutine = map(methodcaller("get_coro"), filter(None, _lazy(task_ref)))
    awaited = map(partial.__call__, filter(None, for_each_link(_NEXT_LINK)), links)
    with_frames = compress(links, for_each_link(_FRAME_ATTRIBUTES))
    frames = map(getattr, with_frames, filter(None, for_each_link(_FRAME_ATTRIBUTES)))
    steps = [
        map(links.append, filter(None, coroutine)),
        map(running.append, map(getattr, links, ["cr_running"], [False])),
        # `cr_await` reads the coroutine's value stack, which is valid only while it is suspended.
        map(links.extend, compress([awaited], map(not_, running))),
        map(copied.append, map(_copy_frame, filter(None, frames))),
    ]
    _run_atomically(steps, cleanup=[links.clear])
    return TaskSnapshot(_as_stack(copied), running == [True], running == [False])


def _lazy(function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """Return an iterator that makes one call when it is consumed, and yields the result."""
    return starmap(function, [arguments])


def _run_atomically(steps: Iterable[Iterator[Any]], cleanup: list[Callable[[], None]]) -> None:
    """Consume the steps and then call the `cleanup` functions, while no other thread can run."""
    # Before Python 3.12 any allocation can start a collection, and its finalizers run bytecode. The
    # collector is paused and resumed within the same C call, so the model never sees it paused.
    was_enabled: list[bool] = []
    pause_gc = chain(map(was_enabled.append, _lazy(gc.isenabled)), _lazy(gc.disable))
    resume_gc = starmap(gc.enable, compress([()], was_enabled))
    finish = chain(*map(_lazy, cleanup), resume_gc)
    try:
        deque(chain(pause_gc, *steps, finish), maxlen=0)
    finally:
        deque(finish, maxlen=0)  # This has something left to do only if a step raised.


def _as_stack(copied: Iterable[tuple[CodeType, int | None, int]]) -> StackSnapshot:
    return [FrameSnapshot(code, line or 0, offset) for code, line, offset in copied]

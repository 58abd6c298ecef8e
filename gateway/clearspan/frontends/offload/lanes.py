"""Runs heavy work on threads, in a separate queue (a lane) for each model."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, ParamSpec, TypeVar

from clearspan_engines.findings.finding import Finding

from ..admission import Reservation
from .helpers import HelperPool
from .outcomes import catch_fault, unwrap

P = ParamSpec("P")
T = TypeVar("T")

# No more than this is parsed, encoded or compressed on the event loop.
INLINE_BYTES = 64 << 10
# No more than this is merely copied on the event loop.
INLINE_COPY_BYTES = 4 << 20
_THREAD_BYTES = 4 << 20
# A thread is started only when all the others are busy, and a queue uses one at a time.
_MAX_THREADS = 1024


class TooHeavyError(Exception):
    """The work must be started again through an Offloader."""


@dataclass
class _Job:
    work: Callable[[], Any]
    reservation: Reservation | None
    future: asyncio.Future[Any]
    helpers: HelperPool


class _ThreadState(threading.local):
    job: _Job | None = None


_this_thread = _ThreadState()


def leave_loop() -> None:
    """Raise TooHeavyError if this is the event loop's thread."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise TooHeavyError


def compute(size: int, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a function that works through about `size` bytes, where it holds up nobody else.

    It may run in another process. So it must have no side effects, and it, its arguments and its
    result must be picklable. A memoryview arrives there as bytes.
    """
    if size > INLINE_BYTES:
        leave_loop()
        if size > _THREAD_BYTES and (job := _this_thread.job):
            return job.helpers.call(partial(function, *args, **kwargs))
    return function(*args, **kwargs)


def charge(size: int) -> None:
    """Have the running job's request hold at least `size` bytes of the budget. Raises Fault."""
    job = _this_thread.job
    if job is None or (reservation := job.reservation) is None:
        return

    async def grow() -> Finding | None:  # The budget belongs to the event loop.
        return catch_fault(reservation.hold, size)

    # The time limit frees this thread if the loop has stopped meanwhile.
    unwrap(asyncio.run_coroutine_threadsafe(grow(), job.future.get_loop()).result(timeout=30))


class Offloader:
    """Runs the jobs that share a key in order, and those with different keys at the same time.

    However much work one model's clients send, it takes one thread and one helper process, and only
    one of their bodies at a time is being unpacked.
    """

    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[_Job]] = {}
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "clearspan-offload")
        self._helpers = HelperPool()

    def submit(
        self, key: Hashable, work: Callable[[], T], reservation: Reservation | None = None
    ) -> asyncio.Future[T | Finding]:
        """Queue the work. It charges what it unpacks to `reservation`, which must outlast it."""
        job = _Job(work, reservation, asyncio.get_running_loop().create_future(), self._helpers)
        queue = self._queues.setdefault(key, deque())
        queue.append(job)
        if len(queue) == 1:
            self._start(key)
        return job.future

    async def run(
        self, key: Hashable, work: Callable[[], T], reservation: Reservation | None = None
    ) -> T:
        """Do the work at once if it is light, and otherwise in its turn. Raises Fault."""
        try:
            return work()
        except TooHeavyError:
            pass
        future = self.submit(key, work, reservation)
        try:
            return unwrap(await asyncio.shield(future))
        except asyncio.CancelledError:
            # A thread cannot be stopped, and the caller's reservation must cover it to its end.
            await asyncio.wait([future])
            raise

    async def run_in_helper(self, key: Hashable, work: Callable[[], T]) -> T:
        """Do picklable work in a helper process, in its turn. Raises Fault."""
        return unwrap(await asyncio.shield(self.submit(key, partial(self._helpers.call, work))))

    def _start(self, key: Hashable) -> None:
        job = self._queues[key][0]
        running = job.future.get_loop().run_in_executor(self._threads, _perform, job)
        running.add_done_callback(partial(self._finish, key))

    def _finish(self, key: Hashable, running: asyncio.Future[Any]) -> None:
        queue = self._queues[key]
        future = queue.popleft().future
        if error := running.exception():
            future.set_exception(error)
        else:
            future.set_result(running.result())
        if queue:
            self._start(key)
        else:
            del self._queues[key]
        self._helpers.retire_idle_later()


def _perform(job: _Job) -> Any:
    _this_thread.job = job
    try:
        # In a future, a Fault would keep the data of its frames alive in a reference cycle.
        return catch_fault(job.work)
    finally:
        _this_thread.job = None

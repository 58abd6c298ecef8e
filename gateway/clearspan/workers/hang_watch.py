"""Samples the workers of one model that are stuck on abandoned requests, and kills hung ones."""

import asyncio
from time import monotonic_ns
from weakref import WeakKeyDictionary

from clearspan_engines.findings.catalogue.workers import WORKER_HUNG
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol import queries

from .activity import read_activity
from .hangs import HangKind, HangTimer, hang_limits
from .worker import Worker

_ANSWER_SECS = 1
_MIN_SILENCE_NS = 500_000_000


class HangWatch:
    """Feeds each silent worker's activity to a `HangTimer`, and acts when that runs out."""

    def __init__(self, abandon_secs: float) -> None:
        self._abandon_secs = abandon_secs
        self._timers: WeakKeyDictionary[Worker, HangTimer] = WeakKeyDictionary()
        # This counts, by index, the workers killed in a row that may have been only slow.
        self._kills: dict[int, int] = {}

    async def check(self, index: int, worker: Worker) -> None:
        """Sample the worker at an index of the pool, and kill it if hung. Call it each second."""
        instance = worker.instance
        since_ns, kills = instance.silent_since_ns(), self._kills.get(index, 0)
        is_silent = monotonic_ns() - since_ns > _MIN_SILENCE_NS
        if not (is_silent and instance.is_abandoned()) or worker.exit_cause is not None:
            return
        activity = await asyncio.to_thread(read_activity, worker.process.pid)
        # A worker that was paused before it could begin a patient client's request is starved.
        activity.is_runnable |= activity.is_stopped and instance.is_next_batch_wanted()
        timer = self._timers.get(worker)
        if timer is None or timer.since_ns != since_ns:
            limits = hang_limits(self._abandon_secs, kills, has_served=instance.has_served())
            self._timers[worker] = HangTimer(limits, since_ns, monotonic_ns(), activity)
            return
        kind = timer.observe(activity, monotonic_ns())
        if kind is None:
            return
        where = (await worker.ask(queries.LocateExecution(), _ANSWER_SECS)).value
        instance.note_begun()
        if instance.is_abandoned() and instance.silent_since_ns() == since_ns:
            is_plain_hang = kind == "waiting" and instance.has_served()
            self._kills[index] = 0 if is_plain_hang else kills + 1
            worker.replace(_hung(worker, kind, where))


def _hung(worker: Worker, kind: HangKind, where: str | None) -> Finding:
    load, instance = worker.load, worker.instance
    silent_secs = (monotonic_ns() - instance.silent_since_ns()) / 1e9
    doing = "made no progress" if kind == "waiting" else "was busy but gave no answer"
    hint = "check `is_cancelled()` in long loops; if the model is only slow, raise --abandon-secs"
    if not instance.has_served():
        hint += ", or move the work of its first call to `initialize` or `model_warmup`"
    return WORKER_HUNG(
        f"the worker of model `{load.model}` {doing} for {silent_secs:.0f} s on "
        "requests that their clients had given up, so it was replaced",
        hint,
        model=load.model,
        version=load.version,
        instance=load.instance,
        where=where,
    )

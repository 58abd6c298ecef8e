"""Samples the workers of one model that are stuck on abandoned requests, and kills the hung."""

import asyncio
from time import monotonic_ns
from weakref import WeakKeyDictionary

from clearspan_engines.findings.catalogue.workers import WORKER_HUNG
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol import queries

from .activity import read_activity
from .hangs import Silence, Verdict, hang_limits
from .worker import Worker

_ANSWER_SECS = 1
_MIN_SILENCE_NS = 500_000_000


class HangWatch:
    def __init__(self, abandon_secs: float) -> None:
        self._abandon_secs = abandon_secs
        self._silences: WeakKeyDictionary[Worker, Silence] = WeakKeyDictionary()
        # This counts, by instance index, the workers killed in a row that may have been only slow.
        self._kills: dict[int, int] = {}

    async def check(self, index: int, worker: Worker) -> None:
        """Call this about once a second for each worker. `index` is its place in the pool."""
        instance = worker.instance
        since_ns, kills = instance.silent_since_ns(), self._kills.get(index, 0)
        is_silent = monotonic_ns() - since_ns > _MIN_SILENCE_NS
        if not (is_silent and instance.is_abandoned()) or worker.verdict is not None:
            return
        activity = await asyncio.to_thread(read_activity, worker.process.pid)
        # A worker that was paused before it could begin a patient client's request is starved.
        activity.is_runnable |= activity.is_stopped and instance.is_next_batch_wanted()
        silence = self._silences.get(worker)
        if silence is None or silence.since_ns != since_ns:
            limits = hang_limits(self._abandon_secs, kills, has_served=instance.has_served())
            self._silences[worker] = Silence(limits, since_ns, monotonic_ns(), activity)
            return
        verdict = silence.observe(activity, monotonic_ns())
        if verdict is None:
            return
        where = (await worker.ask(queries.LocateExecution(), _ANSWER_SECS)).value
        instance.note_begun()
        if instance.is_abandoned() and instance.silent_since_ns() == since_ns:
            is_plain_hang = verdict == "waiting" and instance.has_served()
            self._kills[index] = 0 if is_plain_hang else kills + 1
            worker.replace(_hung(worker, verdict, where))


def _hung(worker: Worker, verdict: Verdict, where: str | None) -> Finding:
    load, instance = worker.load, worker.instance
    silent_secs = (monotonic_ns() - instance.silent_since_ns()) / 1e9
    doing = "made no progress" if verdict == "waiting" else "was busy but gave no answer"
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

"""Unloads the models that are idle, and evicts others to stay within --max-model-memory-bytes.

A model's memory is known only once it has loaded. Until then, it is taken to be what it was the
last time, or the size of its files. As with the byte budget, a load is refused when *the others*
have used the limit up. So a model or an ensemble that is larger than the limit can still be served.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from time import monotonic, monotonic_ns

import psutil

from clearspan_engines.findings.catalogue.devices import MODEL_MEMORY_EXCEEDED
from clearspan_engines.findings.catalogue.requests import OVERLOADED
from clearspan_engines.findings.finding import Fault, Finding, name_list

from ... import wording
from ...detectors import procfs
from ...settings import Settings
from ...tasks import sleep_until_next_second
from ...tracing.cold_starts import ColdStartReason
from ...tracing.recorder import Recorder
from ...workers.retry_after import with_retry_after
from ..fingerprint import model_files
from ..model_source import ModelSource
from ..registry import ModelEntry, Registry
from .eviction import Resident, bytes_in_use, idle_models, models_to_evict, total_bytes

_LIMIT_FLAG = "--max-model-memory-bytes"
# A worker holds about this much before it has read any weights.
_WORKER_BYTES = 16 << 20
# Models grow as they serve, so they are measured this often even when nothing loads.
_MEASURE_SECS = 5.0
_EXIT_POLL_SECS = 0.02


@dataclass
class _Usage:
    """What is known of one model's use. It outlasts an unload."""

    touched_ns: int = 0
    memory_bytes: int = 0
    unloaded_for: ColdStartReason = "not_loaded"


class Unloader:
    """Decides when a loaded model goes. `withdraw` takes it out of service, with no wait."""

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        recorder: Recorder,
        withdraw: Callable[[ModelEntry], None],
    ) -> None:
        self._idle_ns = settings.idle_unload_secs * 10**9
        self._limit_bytes = settings.max_model_memory_bytes
        self._entries = registry.entries
        self._recorder = recorder
        self._withdraw = withdraw
        self._usages: dict[str, _Usage] = {}
        self._admitted: set[str] = set()
        # This is held from a measurement until the workers that it evicts have exited.
        self._lock = asyncio.Lock()
        self._measure_at = 0.0
        self._has_warned = False

    async def run(self) -> None:
        """Watch the models until cancelled."""
        while True:
            await sleep_until_next_second()
            if self._idle_ns:
                idle = idle_models(self._residents(), monotonic_ns() - self._idle_ns)
                self._unload(idle, "idle")
            if self._limit_bytes and monotonic() >= self._measure_at:
                await self._enforce_limit(self._limit_bytes)

    def touch(self, name: str) -> None:
        """Count a model as used now, although no call has reached it."""
        self._usage(name).touched_ns = monotonic_ns()

    def why_cold(self, name: str) -> ColdStartReason:
        return self._usage(name).unloaded_for

    @asynccontextmanager
    async def admitted(self, entry: ModelEntry, *, may_refuse: bool) -> AsyncIterator[None]:
        """Count a model as in use while it loads. Raises Fault if the others leave it no room."""
        if (limit := self._limit_bytes) and may_refuse:
            async with self._lock:
                await self._estimate(entry.source)
                await self._measure()
                others = [model for model in self._residents() if model.name != entry.name]
                if (held := bytes_in_use(others)) >= limit:
                    raise Fault(_no_room(entry.name, held, limit))
        self._admitted.add(entry.name)
        try:
            yield
        finally:
            self._admitted.discard(entry.name)

    async def make_room(self, source: ModelSource) -> None:
        """Evict models until one that is about to start its workers should fit."""
        if limit := self._limit_bytes:
            async with self._lock:
                await self._estimate(source)
                await self._measure()
                await self._evict(models_to_evict(self._residents(), limit))

    def note_loaded(self, name: str) -> None:
        """Start a model's idle time, and have its real size measured at the next tick."""
        self.touch(name)
        self._usage(name).unloaded_for, self._measure_at = "not_loaded", 0.0

    async def evict_oldest(self, count: int) -> bool:
        """Evict up to `count` models that are not in use. Returns whether there was any."""
        async with self._lock:
            names = idle_models(self._residents(), monotonic_ns())[:count]
            await self._evict(names)
        return bool(names)

    async def _enforce_limit(self, limit: int) -> None:
        async with self._lock:
            self._measure_at = monotonic() + _MEASURE_SECS
            await self._measure()
            residents = sorted(self._residents(), key=lambda model: model.used_ns)
            # The latest model stays, or one that is over the limit would load for every request.
            residents[-1:] = [replace(latest, is_in_use=True) for latest in residents[-1:]]
            names = models_to_evict(residents, limit)
            await self._evict(names)
        # A model that has yet to load has only an estimate, which is no ground for a warning.
        staying = [m for m in residents if m.name not in names and self._is_serving(m.name)]
        is_over = total_bytes(staying) > limit
        if is_over and not self._has_warned:
            self._recorder.report_alone(_over_limit(staying, limit))
        self._has_warned = is_over

    async def _evict(self, names: Sequence[str]) -> None:
        entries = [self._entries[name] for name in names]
        self._unload(names, "evicted")
        while any(entry.draining for entry in entries):
            await asyncio.sleep(_EXIT_POLL_SECS)

    def _unload(self, names: Iterable[str], reason: ColdStartReason) -> None:
        for name in names:
            self._usage(name).unloaded_for = reason
            self._withdraw(self._entries[name])
            self._recorder.log.write("info", "model_unloaded", model=name, reason=reason)

    def _residents(self) -> list[Resident]:
        # A request is open from its first byte, which may be long before it reaches its model.
        wanted = {record.model for record in self._recorder.running.values()} | self._admitted
        return [
            self._resident(entry, is_wanted=entry.name in wanted)
            for entry in self._entries.values()
            if entry.models or entry.loading or entry.name in self._admitted
        ]

    def _resident(self, entry: ModelEntry, *, is_wanted: bool) -> Resident:
        usage, versions = self._usage(entry.name), entry.versions()
        is_busy = any(m.open_calls or m.holders or m.has_open_sequences() for m in versions)
        # Old versions that are draining have open requests, which an eviction would wait for.
        is_changing = entry.loading > 0 or entry.draining > 0
        return Resident(
            entry.name,
            max([usage.touched_ns, *(model.statistics.last_finished_ns for model in versions)]),
            usage.memory_bytes,
            is_in_use=is_wanted or is_busy or is_changing or entry.asked_for,
            steps=tuple(entry.source.step_names) if entry.source else (),
        )

    def _is_serving(self, name: str) -> bool:
        return name in self._entries and bool(self._entries[name].models)

    def _usage(self, name: str) -> _Usage:
        return self._usages.setdefault(name, _Usage())

    async def _estimate(self, source: ModelSource | None) -> None:
        if source and source.has_workers:
            usage = self._usage(source.name)
            usage.memory_bytes = usage.memory_bytes or await asyncio.to_thread(_guess, source)

    async def _measure(self) -> None:
        workers = {name: entry.worker_pids() for name, entry in self._entries.items()}
        for name, size in (await asyncio.to_thread(_memory_by_model, workers)).items():
            # A model that was unloaded meanwhile keeps the size that it had.
            if self._is_serving(name):
                self._usage(name).memory_bytes = size


def _guess(source: ModelSource) -> int:
    files = (file for version in source.versions for file in model_files(source.directory, version))
    return _WORKER_BYTES + sum(status.st_size for _, status in files)


def _memory_by_model(workers: dict[str, list[int]]) -> dict[str, int]:
    """Measure each model's workers and their children. Shared pages are divided among them."""
    sessions = procfs.session_members({pid for pids in workers.values() for pid in pids})
    sizes = {name: 0 for name, pids in workers.items() if pids}
    for name in sizes:
        for pid in (member for leader in workers[name] for member in sessions[leader]):
            with suppress(psutil.Error):
                sizes[name] += psutil.Process(pid).memory_full_info().pss
    return sizes


def _no_room(model: str, held_bytes: int, limit: int) -> Finding:
    finding = OVERLOADED(
        f"model `{model}` cannot load now: the models that are in use hold "
        f"{wording.size(held_bytes)}, and {_LIMIT_FLAG} is {wording.size(limit)}",
        f"try again shortly; add replicas, give --load-model fewer models, or raise {_LIMIT_FLAG}",
        model=model,
        setting=_LIMIT_FLAG,
        limit=limit,
    )
    return with_retry_after(finding, 1)


def _over_limit(residents: Sequence[Resident], limit: int) -> Finding:
    largest = sorted(residents, key=lambda model: -model.memory_bytes)
    names = [model.name for model in largest if model.memory_bytes]
    return MODEL_MEMORY_EXCEEDED(
        f"the models in use hold {wording.size(total_bytes(residents))}, but {_LIMIT_FLAG} is "
        f"{wording.size(limit)}; they are {name_list(names)}",
        f"raise {_LIMIT_FLAG}, or give those models fewer instances",
        setting=_LIMIT_FLAG,
        limit=limit,
        memory_bytes=total_bytes(residents),
    )

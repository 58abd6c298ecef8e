"""Loads a model for the requests that want it, and keeps them waiting meanwhile.

All who wait for one model share a `_Demand`, and so one load. When that ends, they are resumed in
the order in which they came, and in one turn of the loop. So the requests of a sequence stay in
order, and no eviction can come between the load and them.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic, monotonic_ns

from clearspan_engines.findings.catalogue.devices import OUT_OF_MEMORY
from clearspan_engines.findings.catalogue.requests import MODEL_UNAVAILABLE
from clearspan_engines.findings.finding import Fault, Finding

from ...calls import AfterLoad, StopWaiting
from ...tasks import Tasks, reporting_exceptions
from ...tracing.cold_starts import ColdStart
from ...tracing.recorder import Recorder
from ...tracing.records import Record, Step
from ...workers.retry_after import with_retry_after
from ..fingerprint import Stamp, stamp
from ..registry import ModelEntry, Registry
from .backoff import LoadBackoff
from .discovery import Discovery
from .unloader import Unloader

# An ensemble's steps are known only once its load has read them, so cycles are sought this often.
_CYCLE_CHECK_SECS = 0.25
_MAX_ATTEMPTS = 5


@dataclass(eq=False)
class _Waiter:
    traces: Sequence[Record | Step]
    resume: AfterLoad
    caller: str  # This is the model whose work led to the call, or "" for a client.
    since_ns: int = field(default_factory=monotonic_ns)


@dataclass
class _Demand:
    waiters: dict[_Waiter, None] = field(default_factory=dict)
    cold_start: ColdStart | None = None  # This is set once it is clear that a load is needed.


class OnDemandLoader:
    """The way in for requests whose model is not loaded. It is a `calls.ModelLoader`.

    `load` loads an entry's model, or waits for the load that is under way. `lend_load_slot` lets
    one more model load at once, until the function that it returns is called.
    """

    def __init__(
        self,
        registry: Registry,
        recorder: Recorder,
        discovery: Discovery,
        unloader: Unloader,
        load: Callable[[ModelEntry], Awaitable[None]],
        lend_load_slot: Callable[[], Callable[[], object]],
    ) -> None:
        self._registry = registry
        self._entries = registry.entries
        self._recorder = recorder
        self._discovery = discovery
        self._unloader = unloader
        self._load = load
        self._lend_load_slot = lend_load_slot
        self._demands: dict[str, _Demand] = {}
        self._backoff = LoadBackoff()
        self._tasks = Tasks()

    def must_wait(self, name: str) -> bool:
        entry = self._entries.get(name)
        return entry is None or not entry.models or name in self._demands

    def would_load(self, name: str) -> bool:
        """Say whether a model is cold, and a request for it would not be refused for a failure."""
        entry = self._entries.get(name)
        if entry is None or entry.models:
            return False
        # A load or unload request clears the failure, and that ends its pause.
        return not (_has_failed(entry) and self._backoff.secs_left(name, monotonic()))

    def wait(
        self, name: str, traces: Sequence[Record | Step], resume: AfterLoad, caller: str = ""
    ) -> StopWaiting:
        if (demand := self._demands.get(name)) is None:
            demand = self._demands[name] = _Demand()
            self._tasks.spawn(self._satisfy(name, demand))
        waiter = _Waiter(traces, resume, caller)
        demand.waiters[waiter] = None
        if demand.cold_start is not None:
            demand.cold_start.add_wait(traces, waiter.since_ns)
        if self._is_starting(caller):
            self._tasks.spawn(self._refuse_cycle(name, demand, waiter))
        return partial(demand.waiters.pop, waiter, None)

    def lend_slot_of(self, name: str) -> Callable[[], object] | None:
        return self._lend_load_slot() if self._is_starting(name) else None

    async def ensure_loaded(self, name: str) -> None:
        """Load a model for a request that runs no inference. Raises Fault."""
        while self.must_wait(name):
            outcome: asyncio.Queue[Finding | None] = asyncio.Queue()
            self.wait(name, (), outcome.put_nowait)
            if refusal := await outcome.get():
                raise Fault(refusal)
        self._unloader.touch(name)

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _satisfy(self, name: str, demand: _Demand) -> None:
        refusal = None
        try:
            # An unload request may come between the end of a load and this task's next turn.
            for _ in range(_MAX_ATTEMPTS):
                await self._load_if_cold(name, demand)
                if (entry := self._entries.get(name)) and entry.models:
                    break
        except Fault as fault:
            refusal = fault.finding
        except Exception as error:  # The waiters need an answer, whatever went wrong.
            refusal = self._recorder.report_bug(error)
        del self._demands[name]
        if demand.cold_start is not None:
            entry = self._entries.get(name)
            demand.cold_start.end(monotonic_ns(), entry.load_span_id if entry else "")
        for waiter in list(demand.waiters):
            if waiter in demand.waiters:  # An earlier waiter's failure may cancel this one.
                self._resume(demand, waiter, refusal)

    def _resume(self, demand: _Demand, waiter: _Waiter, refusal: Finding | None) -> None:
        del demand.waiters[waiter]
        with reporting_exceptions():
            waiter.resume(refusal)

    async def _load_if_cold(self, name: str, demand: _Demand) -> None:
        """Try to load a model, or raise a Fault that says why it cannot serve."""
        entry = await self._find_entry(name)
        if entry.models:
            return
        stamps = await self._stamps(entry)
        self._refuse_if_paused(entry, stamps)
        # A model that calls another is running already, and must be able to finish.
        may_refuse = not (entry.loading or any(waiter.caller for waiter in demand.waiters))
        may_refuse = may_refuse and self._needs_memory(name)
        async with self._unloader.admitted(entry, may_refuse=may_refuse):
            if demand.cold_start is None:
                demand.cold_start = ColdStart(name, self._unloader.why_cold(name))
                for waiter in demand.waiters:
                    demand.cold_start.add_wait(waiter.traces, waiter.since_ns)
            has_evicted = await self._load_or_evict(entry)
        if _has_failed(entry):
            self._backoff.failed(name, stamps, monotonic(), has_evicted=has_evicted)
            raise Fault(self._load_failure(name))
        self._backoff.succeeded(name)

    async def _find_entry(self, name: str) -> ModelEntry:
        entry = self._entries.get(name)
        # An ensemble that failed may have lacked a step whose folder has been added since.
        if entry is None or entry.failure or not any(path.is_dir() for path in entry.directories):
            await self._discovery.look_for([name])
        if (entry := self._entries.get(name)) is None:
            raise Fault(self._registry.not_in_repository(name))
        return entry

    async def _load_or_evict(self, entry: ModelEntry) -> bool:
        """Load a model. If memory runs out, as on a full GPU, evict ever more and try again.

        Returns whether any model was evicted for it.
        """
        rounds = 0
        while True:
            with suppress(Fault):  # The entry keeps the failure.
                await self._load(entry)
            is_out_of_memory = entry.is_down_because_of(OUT_OF_MEMORY)
            if not is_out_of_memory or not await self._unloader.evict_oldest(2**rounds):
                return rounds > 0
            rounds += 1

    def _needs_memory(self, name: str) -> bool:
        """Say whether loading a model would start a worker, for itself or for one of its steps."""
        entries = filter(None, map(self._entries.get, self._reachable(name, self._steps_of)))
        sources = (entry.source for entry in entries if not entry.models)
        # A model whose config has not been read yet may turn out to have workers.
        return any(source is None or source.has_workers for source in sources)

    def _refuse_if_paused(self, entry: ModelEntry, stamps: list[Stamp]) -> None:
        is_paused = self._backoff.secs_left(entry.name, monotonic(), stamps) > 0
        if is_paused and _has_failed(entry) and not entry.loading:
            raise Fault(self._load_failure(entry.name))

    def _load_failure(self, name: str) -> Finding:
        retry_secs = self._backoff.secs_left(name, monotonic())
        return with_retry_after(self._registry.why_not_serving(name, ""), retry_secs)

    async def _stamps(self, entry: ModelEntry) -> list[Stamp]:
        """Return the state of the files of a model, and of its steps however deep."""
        names = self._reachable(entry.name, self._steps_of)
        folders = [f for name in names if (e := self._entries.get(name)) for f in e.directories]
        return await asyncio.to_thread(lambda: [stamp(folder) for folder in folders])

    def _is_starting(self, name: str) -> bool:
        entry = self._entries.get(name)
        return entry is not None and entry.loading > 0

    async def _refuse_cycle(self, name: str, demand: _Demand, waiter: _Waiter) -> None:
        """Refuse a call for which a loading model waits, if the callee is waiting for that load."""
        while waiter in demand.waiters:
            awaited = self._reachable(name, self._awaited_by)
            if waiter.caller in awaited and not self._entries[waiter.caller].models:
                self._resume(demand, waiter, _load_cycle(waiter.caller, name))
            await asyncio.sleep(_CYCLE_CHECK_SECS)

    def _steps_of(self, name: str) -> Sequence[str]:
        entry = self._entries.get(name)
        return entry.source.step_names if entry and entry.source else ()

    def _awaited_by(self, name: str) -> Iterator[str]:
        """Yield the models for which this one's load may be waiting."""
        if self._is_starting(name):
            yield from self._steps_of(name)
            for callee, demand in self._demands.items():
                if any(waiter.caller == name for waiter in demand.waiters):
                    yield callee

    @staticmethod
    def _reachable(start: str, edges: Callable[[str], Iterable[str]]) -> list[str]:
        found = [start]
        for name in found:
            found += [other for other in edges(name) if other not in found]
        return found


def _has_failed(entry: ModelEntry) -> bool:
    """Say whether a model is down because its load failed, and not because of an unload."""
    return entry.failure is not None and not (entry.models or entry.waits_for_step())


def _load_cycle(caller: str, callee: str) -> Finding:
    return MODEL_UNAVAILABLE(
        f"the load of model `{caller}` led to a call to `{callee}`, which cannot serve until "
        f"`{caller}` has loaded",
        "do not make that call in `initialize` or during the warm-up",
        model=callee,
    )

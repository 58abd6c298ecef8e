"""Carries out --reload: watches the models' folders, and loads each model whose files are saved.

It scans as poll mode does, but several times a second. Unlike inotify, that also works in a mounted
or network folder. Each model loads in a task of its own, so that a slow load delays no other, and a
save cancels the load that it makes useless. That is also how a load that hangs can be fixed.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, thread_time, time_ns

from clearspan_engines.findings.finding import Fault, Finding

from ..detectors import procfs
from ..tasks import Tasks, rerun_on_error
from ..tracing.recorder import Recorder
from .manager import Repository
from .registry import ModelEntry
from .saves import RecentActivity, SaveTracker
from .watched_files import Snapshot, forget_code_changed_since, take_snapshot

_SCAN_SECS = 0.15
# A large repository is scanned less often, so that the scans take at most this share of a core.
_MAX_CPU_SHARE = 0.05


class ReloadObserver:
    """Is told what --reload does, on the event loop. This base class does nothing."""

    def reloading(self, model: str, files: list[str]) -> None:
        """These files were saved, added or removed."""

    def loaded(self, model: str, versions: list[str], secs: float | None) -> None:
        """The model serves. `secs` is None for an ensemble that came back with its step."""

    def failed(self, model: str, finding: Finding, *, still_serves: bool) -> None:
        """A load failed, or an ensemble no longer fits its steps."""

    def removed(self, model: str) -> None:
        """The model's folder is gone, so it was unloaded."""

    def ignoring(self, model: str, files: list[str]) -> None:
        """The model seems to write these files itself."""


@dataclass
class _WatchedFolder:
    tracker: SaveTracker
    load: asyncio.Task[None] | None = None
    # This is the wall time at which a load ended, until a whole scan has come after it.
    load_ended_ns: int = 0
    # This has the bytes that each of its processes had written by the last scan.
    written: dict[int, int] | None = None
    was_missing: bool = False
    shown_failure: Finding | None = None

    @property
    def is_loading(self) -> bool:
        return self.load is not None and not self.load.done()


class Reloader:
    """Keeps the loaded models in step with their folders.

    With `only_loaded`, as in explicit mode, it leaves alone those that nobody has asked for.
    """

    def __init__(
        self,
        repository: Repository,
        recorder: Recorder,
        observer: ReloadObserver,
        *,
        only_loaded: bool,
    ) -> None:
        self._repository = repository
        self._registry = repository.registry
        self._recorder = recorder
        self._observer = observer
        self._only_loaded = only_loaded
        self._watched: dict[str, _WatchedFolder] = {}
        self._tasks = Tasks()
        self._scan_problem = ""

    async def start(self, names: list[str]) -> list[Fault]:
        """Load the first models, and begin to watch. Returns the faults of those that failed."""
        faults = []
        for name in dict.fromkeys(names):
            if entry := self._registry.entries.get(name):
                entry.asked_for = True
                files = await asyncio.to_thread(take_snapshot, entry.directories, {})
                self._watched[name] = _WatchedFolder(SaveTracker(files))
            else:
                faults.append(Fault(self._registry.not_in_repository(name)))
                self._observer.failed(name, faults[-1].finding, still_serves=False)
        for name in self._watched:
            self._begin_load(name)
        self._tasks.spawn(rerun_on_error(self._keep_scanning))
        while loads := [w.load for w in self._watched.values() if w.load and w.is_loading]:
            await asyncio.wait(loads)
        entries = self._registry.entries.values()
        return faults + [Fault(entry.failure) for entry in entries if entry.failure]

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _keep_scanning(self) -> None:
        cpu_secs = 0.0
        while True:
            await asyncio.sleep(max(_SCAN_SECS, cpu_secs / _MAX_CPU_SHARE))
            try:
                self._registry.scan()
            except OSError as error:  # The models that are loaded go on serving.
                if self._scan_problem != str(error):
                    self._recorder.log.write("warning", "repository_unreadable", why=str(error))
                self._scan_problem = str(error)
            else:
                self._scan_problem = ""
                cpu_secs = await self._scan_models()

    async def _scan_models(self) -> float:
        """Act on what has changed in each model's folder. Returns the scan's CPU seconds."""
        entries = [entry for entry in self._registry.entries.values() if self._follows(entry)]
        for name in self._watched.keys() - {entry.name for entry in entries}:
            del self._watched[name]
        targets = {
            entry.name: (entry.directories, self._last_files(entry.name), entry.worker_pids())
            for entry in entries
        }
        began_ns = time_ns()
        found, cpu_secs = await asyncio.to_thread(_scan, targets)
        for entry in entries:
            if self._follows(entry):  # A client may have unloaded it during the scan.
                await self._follow(entry, *found[entry.name])
        for watched in self._watched.values():
            if watched.load_ended_ns < began_ns:
                watched.load_ended_ns = 0
        return cpu_secs

    def _follows(self, entry: ModelEntry) -> bool:
        # A config that came with a load request would be lost in a reload.
        return not entry.overridden and (entry.wanted or not self._only_loaded)

    def _last_files(self, name: str) -> Snapshot:
        return self._watched[name].tracker.files if name in self._watched else {}

    async def _follow(self, entry: ModelEntry, files: Snapshot, written: dict[int, int]) -> None:
        if (watched := self._watched.get(entry.name)) is None:
            watched = self._watched[entry.name] = _begin_watching(entry, files)
        was_missing, watched.was_missing = watched.was_missing, not entry.directories
        if not entry.directories:
            # A folder that is being replaced is missing for a moment.
            if was_missing and entry.wanted:
                await self._remove(entry, watched)
            return
        activity = RecentActivity(
            is_loading=bool(entry.loading) or watched.is_loading,
            load_ended_ns=watched.load_ended_ns,
            # A version that is being retired may write in `finalize`.
            has_written=bool(entry.draining) or written != (watched.written or {}),
            has_failed=entry.failure is not None,
        )
        watched.written = None if entry.draining else written
        saves = watched.tracker.observe(files, activity)
        if saves.given_up:
            self._observer.ignoring(entry.name, saves.given_up)
        if saves.saved:
            self._observer.reloading(entry.name, saves.saved)
            self._begin_load(entry.name)

    async def _remove(self, entry: ModelEntry, watched: _WatchedFolder) -> None:
        if watched.load:
            watched.load.cancel()
        del self._watched[entry.name]
        await self._repository.withdraw(entry)
        self._observer.removed(entry.name)
        self._report_outcomes()

    def _begin_load(self, name: str, *, is_retry: bool = False) -> None:
        watched = self._watched[name]
        if watched.load:
            watched.load.cancel()
        watched.load = self._tasks.spawn(self._load(name, watched, is_retry))

    async def _load(self, name: str, watched: _WatchedFolder, is_retry: bool) -> None:
        began = monotonic()
        has_loaded = await self._repository.reload(name)
        watched.load_ended_ns = time_ns()
        if has_loaded or not is_retry:  # Each save gets an answer, even if it is the same one.
            watched.shown_failure = None
        if has_loaded:
            self._report_loaded(name, monotonic() - began)
        self._report_outcomes()
        if has_loaded:
            for ensemble in self._repository.failed_ensembles():
                if (other := self._watched.get(ensemble)) and not other.is_loading:
                    self._begin_load(ensemble, is_retry=True)

    def _report_outcomes(self) -> None:
        """Tell of each new failure and recovery. A step's load may cause an ensemble's."""
        for name, watched in self._watched.items():
            entry = self._registry.entries.get(name)
            if entry is None or entry.loading or entry.failure == watched.shown_failure:
                continue
            watched.shown_failure = entry.failure
            if entry.failure:
                finding = self._recorder.recordable(entry.failure)
                self._observer.failed(name, finding, still_serves=bool(entry.models))
            elif entry.models:
                self._report_loaded(name, None)

    def _report_loaded(self, name: str, secs: float | None) -> None:
        entry = self._registry.entries.get(name)
        versions = [model.version for model in entry.versions()] if entry else []
        self._observer.loaded(name, versions, secs)


def _begin_watching(entry: ModelEntry, files: Snapshot) -> _WatchedFolder:
    """Watch a new model, or one that a client or an ensemble has loaded since the last scan."""
    if not entry.wanted:
        return _WatchedFolder(SaveTracker({}))
    # The model was loaded between two scans, so its code may have been edited since that load.
    load_began_ns = time_ns() - int((monotonic() - entry.loading_since) * 1e9)
    loaded_files = forget_code_changed_since(files, load_began_ns)
    return _WatchedFolder(SaveTracker(loaded_files), load_ended_ns=time_ns())


def _scan(
    targets: dict[str, tuple[list[Path], Snapshot, list[int]]],
) -> tuple[dict[str, tuple[Snapshot, dict[int, int]]], float]:
    """Read each model's files, and what its workers and their children have written so far."""
    began = thread_time()
    sessions = procfs.session_members({pid for *_, pids in targets.values() for pid in pids})

    def written_by(leaders: Iterable[int]) -> dict[int, int]:
        return {pid: procfs.written_bytes(pid) for leader in leaders for pid in sessions[leader]}

    found = {}
    for name, (directories, previous, pids) in targets.items():
        # In this order, every write is counted by the scan that sees its file at rest.
        written = written_by(pids)
        found[name] = take_snapshot(directories, previous), written
    return found, thread_time() - began

"""Carries out the loads and unloads that `manager.py` and `on_demand/` decide on.

Every load takes the same way, in a task of its own and under the lock of the model's entry:

1. A model in object storage is downloaded. The folder's stamp is compared with the last one, and an
   unchanged model is left running.
2. `reader.py` reads and checks the config. Its findings go into the load's trace.
3. `loading/` makes a model for each version. An ensemble loads its steps first.
4. The `Publisher` puts the new models into the `Registry`, and drains the old ones.
5. The ensembles that have this model as a step are checked again, and rebuilt if need be.

A load that fails leaves the old versions serving. Its finding stays in the entry, to explain the
model's state in the repository index and to later requests.
"""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic, monotonic_ns

from clearspan_engines.findings.catalogue.requests import REQUEST_CANCELLED
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.events import Event

from ..models.ensemble.model import Ensemble
from ..settings import Settings
from ..tasks import Tasks
from ..tracing.folding import add_event
from ..tracing.recorder import Recorder, internal_error
from ..tracing.records import Record
from .aliases import aliases_in
from .changes import load_failed
from .checks.mutes import mute_rules
from .fingerprint import stamp
from .layout import is_folder
from .loading.ensembles import assemble, find_steps, refuse_cycle
from .loading.versions import VersionLoader
from .model_source import ModelSource, ReadOptions, raise_first_error
from .object_storage.buckets import Buckets
from .on_demand.discovery import Discovery
from .on_demand.unloader import Unloader
from .publisher import Publisher
from .reader import duplicate_model, read_model
from .registry import ModelEntry, Registry
from .uploads import Uploads

# A cold start waits this long for a model's listing, and then takes the copy that it had before.
_COLD_LISTING_SECS = 3.0


@dataclass
class _Fetch:
    """The fetch of a model's files, which comes before it is known whether they need a load."""

    start_ns: int = field(default_factory=monotonic_ns)
    is_remote: bool = False
    warnings: list[Finding] = field(default_factory=list)


@dataclass
class LoadRunner:
    """Takes a model from its files into service, and out again. A load that fails raises Fault."""

    settings: Settings
    registry: Registry
    recorder: Recorder
    options: ReadOptions
    buckets: Buckets
    uploads: Uploads
    versions: VersionLoader
    publisher: Publisher
    discovery: Discovery
    unloader: Unloader
    _tasks: Tasks = field(default_factory=Tasks, init=False)

    async def load(
        self,
        name: str,
        config: str | None = None,
        upload: Path | None = None,
        *,
        restart: bool = False,
    ) -> None:
        """Load one model. Unless `restart` is set, versions with unchanged files go on running."""
        entry = self.registry.entries.get(name)
        if entry is None or not (upload or entry.directories):
            raise Fault(self.registry.not_in_repository(name))
        entry.wanted = True
        # This comes before any await, or another request's scan would drop an upload's entry.
        entry.loading += 1
        # The load is shielded, so that a client that disconnects cannot leave it half done.
        work = self._load_if_changed(entry, upload or entry.directories[0], config, restart)
        await asyncio.shield(self._tasks.spawn(work))

    async def reload(self, entry: ModelEntry) -> None:
        """Load every version again, in the caller's task, so that it can be cancelled."""
        entry.wanted = True
        entry.loading += 1
        entry.stamps.clear()
        await self._load_if_changed(entry, entry.directories[0], None, restart=False)

    async def cancel_loads(self) -> None:
        await self._tasks.cancel()

    async def _load_if_changed(
        self, entry: ModelEntry, directory: Path, config: str | None, restart: bool
    ) -> None:
        try:
            async with entry.lock:
                entry.loading_since = monotonic()
                fetch = _Fetch(is_remote=self.buckets.holds(directory))
                directory = await self._fetch(entry, directory, fetch, restart)
                current_stamp = await asyncio.to_thread(stamp, directory)
                is_unchanged = current_stamp == entry.stamps.get(None) and not restart
                # An unchanged ensemble is loaded all the same, since its steps may have changed.
                if not is_unchanged or not entry.models or isinstance(entry.models[""], Ensemble):
                    entry.stamps[None] = current_stamp
                    record = self._begin_record(entry, fetch)
                    await self._read_and_load(entry, record, directory, config, restart)
                else:  # With no load, there is no trace to carry the fetch's warnings.
                    for warning in fetch.warnings:
                        self.recorder.report_alone(warning)
        finally:
            entry.loading -= 1
            self.release_copies(entry)
        self.publisher.refresh_ensembles(entry.name)

    async def _fetch(
        self, entry: ModelEntry, directory: Path, fetch: _Fetch, restart: bool
    ) -> Path:
        """Return the folder to load from, once a model in object storage has been downloaded."""
        try:
            if restart:  # A load request is a deploy, which must not succeed with the old files.
                return await self.buckets.fetch(directory)
            listing_secs = _COLD_LISTING_SECS if entry.on_demand else None
            return await self.buckets.fetch_or_reuse(directory, fetch.warnings.append, listing_secs)
        except Fault as fault:
            # Each poll tries again, but the history needs only the first failure.
            is_news = entry.failure is None or entry.failure.code != fault.finding.code
            record = self._begin_record(entry, fetch)
            self._note_failure(entry, record, fault.finding)
            if is_news:
                self.recorder.keep_change(load_failed(record))
            entry.stamps.pop(None, None)
            raise

    def release_copies(self, entry: ModelEntry) -> None:
        """Let the cache prune the copies of a model that nothing reads any more."""
        if not (entry.loading or entry.draining):
            self.buckets.release(entry.name, entry.folders_in_use())

    def _begin_record(self, entry: ModelEntry, fetch: _Fetch) -> Record:
        """Open the trace of a load, which for a model in object storage includes its fetch."""
        record = self.recorder.begin("load", f"load {entry.name}", entry.name)
        entry.load_span_id = record.span_id
        if fetch.is_remote:
            took_ns = record.start_ns - fetch.start_ns
            add_event(record, Event(record.start_ns, "fetched", {"took_ns": took_ns}))
            record.start_ns, record.wall_ns = fetch.start_ns, record.wall_ns - took_ns
        for warning in fetch.warnings:
            self.recorder.report(warning, record)
        return record

    def _note_failure(self, entry: ModelEntry, record: Record, failure: Finding) -> None:
        entry.failure = failure
        self.recorder.end(record, "", failure)
        if entry.on_demand and not (entry.models or entry.asked_for):
            entry.wanted = False  # The model is cold again, so only a request retries it.

    async def _read_and_load(
        self, entry: ModelEntry, record: Record, directory: Path, config: str | None, restart: bool
    ) -> None:
        try:
            source = await asyncio.to_thread(read_model, directory, self.options, config)
            if len(entry.directories) > 1:
                source.findings.insert(0, duplicate_model(entry.name, entry.directories))
            if not entry.models:
                entry.source, entry.aliases = source, aliases_in(source.config)
            self.recorder.mutes.set_for_model(entry.name, mute_rules(source))
            for finding in source.findings:
                self.recorder.report(finding, record)
            raise_first_error(source.findings)
            if source.engine == "ensemble":
                await self._load_steps(source, restart)
                steps = find_steps(source, self.registry)
                models = assemble(source, steps, self.registry, self.recorder, record)
            else:
                await self.unloader.make_room(source)
                models = await self.versions.load(entry, source, record, may_keep=not restart)
            self.publisher.publish(entry, source, models, record)
            self.unloader.note_loaded(entry.name)
        except asyncio.CancelledError:
            message = f"the load of model `{entry.name}` was cancelled"
            hint = "nothing, if its files were saved again or the server stopped"
            self.recorder.end(record, "", REQUEST_CANCELLED(message, hint, model=entry.name))
            raise
        except Exception as error:
            failure = error.finding if isinstance(error, Fault) else internal_error(error)
            self._note_failure(entry, record, failure)
            self.recorder.keep_change(load_failed(record))
            if entry.models and entry.source:  # The old versions go on, under their own config.
                self.recorder.mutes.set_for_model(entry.name, mute_rules(entry.source))
            if self.settings.loads_when_asked:
                entry.stamps.pop(None, None)  # The same request is worth another try.
            self.uploads.discard(directory)
            raise Fault(failure) from None
        entry.overridden = config is not None
        entry.uploaded = self.uploads.holds(directory)

    async def _load_steps(self, source: ModelSource, restart: bool) -> None:
        """Load an ensemble's steps. Their failures are left for `find_steps` to explain."""
        if self.settings.loads_on_demand and not all(map(self._has_folder, source.step_names)):
            await self.discovery.look_for(source.step_names)  # A step may be new, or gone.
        await asyncio.to_thread(refuse_cycle, source, self.registry)
        steps = filter(None, map(self.registry.entries.get, source.step_names))
        loads = [self.load_or_wait(step, restart) for step in steps]
        await asyncio.gather(*loads, return_exceptions=True)

    def _has_folder(self, name: str) -> bool:
        """Say whether the last scan found a model, and its folder has not been deleted since."""
        folders = self.registry.entries[name].directories if name in self.registry.entries else []
        return any(self.buckets.holds(folder) or is_folder(folder) for folder in folders)

    async def load_or_wait(self, entry: ModelEntry, restart: bool) -> None:
        """Load a model that an ensemble or a request needs, unless its load is under way."""
        if entry.on_demand and entry.models and not restart:
            return  # Reloading a model that is already serving would end its open sequences.
        # If all models load at the start, a wanted one that is down has failed, and is not retried.
        is_worth_trying = self.settings.loads_when_asked or not entry.wanted
        if is_worth_trying and not (entry.loading or entry.overridden):
            await self.load(entry.name, restart=restart)
        else:
            await asyncio.sleep(0)  # A load that has only just begun has yet to take the lock.
            async with entry.lock:  # This waits for any load that is under way.
                pass

    async def unload(self, entry: ModelEntry, dependents: bool = False) -> None:
        """Unload a model. With `dependents`, also unload its steps that nothing else needs."""
        async with entry.lock:
            if entry.on_demand:
                self._release_ensembles_over(entry.name)
            self.take_out_of_service(entry)
        for name in entry.source.step_names if dependents and entry.source else ():
            step = self.registry.entries.get(name)
            if step and not step.asked_for and not self.registry.ensembles_over(name):
                await self.unload(step, dependents=True)

    def _release_ensembles_over(self, name: str) -> None:
        """Unload the ensembles that would fail without a step. A request brings them all back."""
        for ensemble in self.registry.ensembles_over(name):
            if not (ensemble.loading or ensemble.asked_for):
                self._release_ensembles_over(ensemble.name)
                self.take_out_of_service(ensemble)

    def take_out_of_service(self, entry: ModelEntry) -> None:
        """Unload a model that no load is working on."""
        entry.wanted = entry.overridden = False
        # In on-demand mode, --load-model still keeps the model loaded once a request reloads it.
        entry.asked_for = entry.asked_for and entry.on_demand
        entry.failure = None
        entry.stamps.clear()
        self.publisher.withdraw(entry)
        self.release_copies(entry)
        self.publisher.refresh_ensembles(entry.name)

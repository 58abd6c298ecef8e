"""Decides what is loaded and unloaded, and when: at the start, on request, and when files change.

Every load takes the same way, in a task of its own and under the lock of the model's entry:

1. A model in object storage is downloaded. The folder's stamp is compared with the last one, and an
   unchanged model is left running.
2. `reader.py` reads and checks the config. Its findings go into the load's trace.
3. `loading/` makes a model for each version. An ensemble loads its steps first.
4. The `Publisher` puts the new models into the `Registry`, and drains the old ones.
5. The ensembles that have this model as a step are checked again, and rebuilt if need be.

A load that fails leaves the old versions serving. Its finding stays in the entry, to explain the
model's state in the repository index and to later requests.

In on-demand mode, `on_demand/` makes those decisions, and calls on this module to carry them out.
"""

import asyncio
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from time import monotonic

from clearspan_engines.findings.catalogue.requests import (
    FEATURE_UNAVAILABLE,
    MALFORMED_REQUEST,
    REQUEST_CANCELLED,
)
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol import queries

from ..metrics.custom import CustomMetrics
from ..metrics.triton import MetricsConfig
from ..models.cache import ResponseCache
from ..models.ensemble.model import Ensemble
from ..settings import Settings
from ..storage.capture_recorder import CaptureRecorder
from ..tasks import Tasks, rerun_on_error
from ..tracing.recorder import Recorder, internal_error
from ..tracing.records import Record
from ..workers.services import WorkerServices
from .aliases import aliases_in
from .changes import load_failed
from .checks.mutes import mute_rules
from .fingerprint import stamp
from .layout import is_folder
from .llm_repository import llm_model_name
from .loading.ensembles import assemble, find_steps, refuse_cycle
from .loading.versions import VersionLoader
from .model_source import ModelSource, ReadOptions, raise_first_error
from .object_storage.buckets import Buckets
from .on_demand.discovery import Discovery
from .on_demand.loader import OnDemandLoader
from .on_demand.unloader import Unloader
from .publisher import Publisher
from .reader import duplicate_model, read_model
from .registry import ModelEntry, Registry
from .uploads import Uploads

# A request waits this long for object storage to list its models, and then gets the last listing.
_LISTING_WAIT_SECS = 3.0


class Repository:
    """Loads and unloads models, and keeps the `registry` in which requests find them."""

    def __init__(
        self,
        settings: Settings,
        recorder: Recorder,
        options: ReadOptions,
        metrics_config: MetricsConfig,
        cache: ResponseCache | None,
        capture_recorder: CaptureRecorder,
    ) -> None:
        self._buckets = Buckets(
            settings.repository_urls,
            settings.model_cache_dir,
            settings.state_dir,
            os.environ,
            partial(recorder.log.write, "info"),
            recorder.report_alone,
        )
        self.registry = Registry(
            settings.repository_folders,
            llm_model_name(settings),
            loads_on_demand=settings.loads_on_demand,
            remote_models=self._buckets.directories,
        )
        self._entries = self.registry.entries
        self._control_mode = settings.model_control_mode
        self._recorder = recorder
        self.custom_metrics = CustomMetrics()
        self._capture_recorder = capture_recorder
        self._options = options
        self._cache = cache
        self._loads_when_asked = settings.loads_when_asked
        self._loads_all = not settings.loads_when_asked or "*" in settings.load_model
        self._uploads = Uploads()
        self._discovery = Discovery(self.registry, options, self.rescan, self._finish_rescan)
        self._unloader = Unloader(settings, self.registry, recorder, self._take_out_of_service)
        self.on_demand = self._on_demand_loader() if settings.loads_on_demand else None
        find, metrics = self.registry.find, self.custom_metrics
        self._versions = VersionLoader(
            WorkerServices(settings, recorder, metrics, find, self.answer, self.on_demand)
        )
        self._publisher = Publisher(
            self.registry,
            recorder,
            metrics_config,
            cache,
            capture_recorder,
            self._uploads,
            self._release_copies,
        )
        self._loads = Tasks()

    async def open(self) -> None:
        """Learn which models there are, at the start. Raises Fault or OSError."""
        await self._buckets.open()
        if self._loads_all:
            await self._buckets.drop_empty_folders()
        self.registry.scan()

    async def begin_on_demand(self) -> None:
        """Learn what the models that are not loaded are called, and begin to unload idle ones."""
        await self._discovery.read_new_configs()
        self._loads.spawn(rerun_on_error(self._unloader.run))

    async def rescan(self) -> None:
        """Learn which models the repositories have now, on behalf of a request. Raises Fault."""
        await self._buckets.refresh(_LISTING_WAIT_SECS)
        self.registry.rescan()

    async def load_all(self, names: list[str]) -> list[Fault]:
        """Load models side by side, and return the faults of those that failed."""
        for name in names:
            if entry := self._entries.get(name):
                entry.asked_for = True
        results = await asyncio.gather(*map(self._load, names), return_exceptions=True)
        return [result for result in results if isinstance(result, Fault)]

    async def poll(self) -> None:
        """Follow the folders: load what is new or changed, and unload what is gone."""
        await self._buckets.refresh()
        self.registry.scan()
        changed, remote = [], {}
        for entry in list(self._entries.values()):
            if not entry.directories:
                await self._unload(entry)
            elif self._buckets.holds(entry.directories[0]):
                remote[entry.directories[0]] = None not in entry.stamps
            elif entry.stamps.get(None) != await asyncio.to_thread(stamp, entry.directories[0]):
                changed.append(entry.name)
        changed += await self._buckets.models_to_load(remote)
        failed = self.failed_ensembles()
        await self.load_all(changed)
        if changed:
            await self.load_all([name for name in failed if name not in changed])

    async def reload(self, name: str) -> bool:
        """Load a model from its folder, even if it looks unchanged. Returns whether that worked.

        Unlike the other loads, this one stops if its task is cancelled.
        """
        entry = self._entries.get(name)
        if entry is None or not entry.directories:
            return False
        entry.wanted = True
        entry.loading += 1
        entry.stamps.clear()
        try:
            await self._load_if_changed(entry, entry.directories[0], None, restart=False)
        except Fault:
            return False
        return True

    async def withdraw(self, entry: ModelEntry) -> None:
        """Unload a model whose folder is gone, in any control mode."""
        await self._unload(entry)

    def failed_ensembles(self) -> list[str]:
        """Name the ensembles whose config may have failed only because a step was yet to change."""
        ensembles = [entry for entry in self._entries.values() if entry.is_ensemble()]
        return [entry.name for entry in ensembles if entry.failure and not entry.waits_for_step()]

    async def load(self, name: str, config: str = "", files: Mapping[str, bytes] = {}) -> None:
        """Carry out a load request. Raises Fault.

        As in Triton, this restarts a model even if none of its files has changed. A model may read
        data from outside its folder, and this is how it is told to read that again.
        """
        self._require_control("loaded")
        if self.on_demand and (config or files):
            raise Fault(_override_would_be_lost(name))
        await self.rescan()
        if name not in self._entries and not files:
            await self._finish_rescan()
        upload = None
        if files:
            if not config:
                message = f"the load request for model `{name[:200]}` has files but no config"
                raise Fault(MALFORMED_REQUEST(message, "add the `config` parameter"))
            upload = await asyncio.to_thread(self._uploads.write, name, files)
            self.registry.ensure_entry(name)
        if (entry := self._entries.get(name)) and not self.on_demand:
            entry.asked_for = True
        await self._load(name, config or None, upload, restart=True)

    async def unload(self, name: str, dependents: bool = False) -> None:
        """Take a model out of service, without waiting for its open requests. Raises Fault.

        With `dependents`, an ensemble's steps go too, unless something else needs them.
        """
        self._require_control("unloaded")
        if entry := self._entries.get(name):
            await self._unload(entry, dependents)

    async def answer(self, query: queries.RepositoryQuery) -> bool | None:
        """Carry out what a model asks of the repository. Raises Fault."""
        match query:
            case queries.LoadModel():
                await self.load(query.model, query.config, query.files)
            case queries.UnloadModel():
                await self.unload(query.model, query.dependents)
            case queries.IsModelReady():
                return await self.registry.is_model_ready(query.model, query.version)
        return None

    async def close(self) -> None:
        """Cancel the loads, stop every model, and close the captures and the cache."""
        if self.on_demand:
            await self.on_demand.close()
        await self._loads.cancel()
        await self._publisher.close()
        await self._versions.close()
        self._uploads.close()
        await self._buckets.close()
        await self._capture_recorder.close()
        if self._cache is not None:
            await self._cache.close()

    async def _finish_rescan(self) -> None:
        """Wait for slow listings, which may have a model that `rescan` did not find.

        Raises Fault if one has failed, since the model cannot then be called unknown.
        """
        if await self._buckets.require_listings():
            self.registry.rescan()

    def _on_demand_loader(self) -> OnDemandLoader:
        return OnDemandLoader(
            self.registry,
            self._recorder,
            self._discovery,
            self._unloader,
            partial(self._load_or_wait, restart=False),
            # The version loader needs this one, so it is looked up only when it is called.
            lambda: self._versions.lend_slot(),
        )

    async def _load(
        self,
        name: str,
        config: str | None = None,
        upload: Path | None = None,
        *,
        restart: bool = False,
    ) -> None:
        """Load one model. Unless `restart` is set, versions with unchanged files go on running."""
        entry = self._entries.get(name)
        if entry is None or not (upload or entry.directories):
            raise Fault(self.registry.not_in_repository(name))
        entry.wanted = True
        # This comes before any await, or another request's scan would drop an upload's entry.
        entry.loading += 1
        # The load is shielded, so that a client that disconnects cannot leave it half done.
        work = self._load_if_changed(entry, upload or entry.directories[0], config, restart)
        await asyncio.shield(self._loads.spawn(work))

    async def _load_if_changed(
        self, entry: ModelEntry, directory: Path, config: str | None, restart: bool
    ) -> None:
        try:
            async with entry.lock:
                entry.loading_since = monotonic()
                directory = await self._fetch(entry, directory, restart)
                current_stamp = await asyncio.to_thread(stamp, directory)
                is_unchanged = current_stamp == entry.stamps.get(None) and not restart
                # An unchanged ensemble is loaded all the same, since its steps may have changed.
                if not is_unchanged or not entry.models or isinstance(entry.models[""], Ensemble):
                    entry.stamps[None] = current_stamp
                    await self._read_and_load(entry, directory, config, restart)
        finally:
            entry.loading -= 1
            self._release_copies(entry)
        self._publisher.refresh_ensembles(entry.name)

    async def _fetch(self, entry: ModelEntry, directory: Path, restart: bool) -> Path:
        """Return the folder to load from, once a model in object storage has been downloaded."""
        try:
            # A load request is a deploy, which must not succeed with the old files.
            return await self._buckets.fetch(directory, may_be_stale=not restart)
        except Fault as fault:
            # Each poll tries again, but the history needs only the first failure.
            is_news = entry.failure is None or entry.failure.code != fault.finding.code
            record = self._begin_record(entry)
            self._note_failure(entry, record, fault.finding)
            if is_news:
                self._recorder.keep_change(load_failed(record))
            entry.stamps.pop(None, None)
            raise

    def _release_copies(self, entry: ModelEntry) -> None:
        """Let the cache prune the copies of a model that nothing reads any more."""
        if not (entry.loading or entry.draining):
            self._buckets.release(entry.name, entry.folders_in_use())

    def _begin_record(self, entry: ModelEntry) -> Record:
        record = self._recorder.begin("load", f"load {entry.name}", entry.name)
        entry.load_span_id = record.span_id
        return record

    def _note_failure(self, entry: ModelEntry, record: Record, failure: Finding) -> None:
        entry.failure = failure
        self._recorder.end(record, "", failure)
        if entry.on_demand and not (entry.models or entry.asked_for):
            entry.wanted = False  # It is cold again, so only a request tries another load.

    async def _read_and_load(
        self, entry: ModelEntry, directory: Path, config: str | None, restart: bool
    ) -> None:
        record = self._begin_record(entry)
        try:
            source = await asyncio.to_thread(read_model, directory, self._options, config)
            if len(entry.directories) > 1:
                source.findings.insert(0, duplicate_model(entry.name, entry.directories))
            if not entry.models:
                entry.source, entry.aliases = source, aliases_in(source.config)
            self._recorder.mutes.set_for_model(entry.name, mute_rules(source))
            for finding in source.findings:
                self._recorder.report(finding, record)
            raise_first_error(source.findings)
            if source.engine == "ensemble":
                await self._load_steps(source, restart)
                steps = find_steps(source, self.registry)
                models = assemble(source, steps, self.registry, self._recorder, record)
            else:
                await self._unloader.make_room(source)
                models = await self._versions.load(entry, source, record, may_keep=not restart)
            self._publisher.publish(entry, source, models, record)
            self._unloader.note_loaded(entry.name)
        except asyncio.CancelledError:
            message = f"the load of model `{entry.name}` was cancelled"
            hint = "nothing, if its files were saved again or the server stopped"
            self._recorder.end(record, "", REQUEST_CANCELLED(message, hint, model=entry.name))
            raise
        except Exception as error:
            failure = error.finding if isinstance(error, Fault) else internal_error(error)
            self._note_failure(entry, record, failure)
            self._recorder.keep_change(load_failed(record))
            if entry.models and entry.source:  # The old versions go on, under their own config.
                self._recorder.mutes.set_for_model(entry.name, mute_rules(entry.source))
            if self._loads_when_asked:
                entry.stamps.pop(None, None)  # The same request is worth another try.
            self._uploads.discard(directory)
            raise Fault(failure) from None
        entry.overridden = config is not None
        entry.uploaded = self._uploads.holds(directory)

    async def _load_steps(self, source: ModelSource, restart: bool) -> None:
        """Load an ensemble's steps. Their failures are left for `find_steps` to explain."""
        if self.on_demand and not all(map(self._has_folder, source.step_names)):
            await self._discovery.look_for(source.step_names)  # A step may be new, or gone.
        await asyncio.to_thread(refuse_cycle, source, self.registry)
        steps = filter(None, map(self._entries.get, source.step_names))
        loads = [self._load_or_wait(step, restart) for step in steps]
        await asyncio.gather(*loads, return_exceptions=True)

    def _has_folder(self, name: str) -> bool:
        """Say whether the last scan found a model, and its folder has not been deleted since."""
        folders = self._entries[name].directories if name in self._entries else []
        return any(self._buckets.holds(folder) or is_folder(folder) for folder in folders)

    async def _load_or_wait(self, entry: ModelEntry, restart: bool) -> None:
        """Load a model that an ensemble or a request needs, unless its load is under way."""
        if entry.on_demand and entry.models and not restart:
            return  # A request for an ensemble must not end the sequences of a step that serves.
        # Where all models load at the start, one that is wanted and is down has just failed.
        is_worth_trying = self._loads_when_asked or not entry.wanted
        if is_worth_trying and not (entry.loading or entry.overridden):
            await self._load(entry.name, restart=restart)
        else:
            await asyncio.sleep(0)  # A load that has only just begun has yet to take the lock.
            async with entry.lock:  # This waits for any load that is under way.
                pass

    async def _unload(self, entry: ModelEntry, dependents: bool = False) -> None:
        async with entry.lock:
            if entry.on_demand:
                self._release_ensembles_over(entry.name)
            self._take_out_of_service(entry)
        for name in entry.source.step_names if dependents and entry.source else ():
            step = self._entries.get(name)
            if step and not step.asked_for and not self.registry.ensembles_over(name):
                await self._unload(step, dependents=True)

    def _release_ensembles_over(self, name: str) -> None:
        """Unload the ensembles that would fail without a step. A request brings them all back."""
        for ensemble in self.registry.ensembles_over(name):
            if not (ensemble.loading or ensemble.asked_for):
                self._release_ensembles_over(ensemble.name)
                self._take_out_of_service(ensemble)

    def _take_out_of_service(self, entry: ModelEntry) -> None:
        """Unload a model that no load is working on."""
        entry.wanted = entry.overridden = False
        # On demand, a model of --load-model is kept again as soon as it is back.
        entry.asked_for = entry.asked_for and entry.on_demand
        entry.failure = None
        entry.stamps.clear()
        self._publisher.withdraw(entry)
        self._release_copies(entry)
        self._publisher.refresh_ensembles(entry.name)

    def _require_control(self, verb: str) -> None:
        if not self._loads_when_asked:
            mode = self._control_mode
            finding = FEATURE_UNAVAILABLE(
                f"models cannot be {verb} on request, because --model-control-mode is {mode}",
                "start the server with --model-control-mode explicit",
            )
            raise Fault(finding.with_status("UNAVAILABLE"))  # Triton gives this status too.


def _override_would_be_lost(name: str) -> Finding:
    return FEATURE_UNAVAILABLE(
        f"the load request for model `{name[:200]}` has a config or files, which would be lost "
        "when the model is next unloaded, because --model-control-mode is on-demand",
        "put them in the repository, or use --model-control-mode explicit",
    )

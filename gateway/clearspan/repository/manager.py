"""Decides what is loaded and unloaded, and when: at the start, on request, and when files change.

In on-demand mode, `on_demand/` makes those decisions. `load_runner.py` carries all of them out.
"""

import asyncio
import os
from collections.abc import Mapping
from functools import partial

from clearspan_engines.findings.catalogue.requests import (
    FEATURE_UNAVAILABLE,
    MALFORMED_REQUEST,
)
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol import queries

from ..metrics.custom import CustomMetrics
from ..metrics.triton import MetricsConfig
from ..models.cache import ResponseCache
from ..settings import Settings
from ..storage.capture_recorder import CaptureRecorder
from ..tasks import Tasks, rerun_on_error
from ..tracing.recorder import Recorder
from ..workers.services import WorkerServices
from .fingerprint import stamp
from .llm_repository import llm_model_name
from .load_runner import LoadRunner
from .loading.versions import VersionLoader
from .model_source import ReadOptions
from .object_storage.buckets import Buckets
from .on_demand.discovery import Discovery
from .on_demand.loader import OnDemandLoader
from .on_demand.unloader import Unloader
from .publisher import Publisher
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
        self._cache = cache
        self._loads_when_asked = settings.loads_when_asked
        self._loads_all = not settings.loads_when_asked or "*" in settings.load_model
        self._uploads = Uploads()
        self._discovery = Discovery(self.registry, options, self.rescan, self._finish_rescan)
        # The runner needs these parts, so their lambdas look it up only when they are called.
        self._unloader = Unloader(
            settings, self.registry, recorder, lambda entry: self._runner.take_out_of_service(entry)
        )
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
            lambda entry: self._runner.release_copies(entry),
        )
        self._runner: LoadRunner = LoadRunner(
            settings,
            self.registry,
            recorder,
            options,
            self._buckets,
            self._uploads,
            self._versions,
            self._publisher,
            self._discovery,
            self._unloader,
        )
        self._tasks = Tasks()

    async def open(self) -> None:
        """Learn which models there are, at the start. Raises Fault or OSError."""
        await self._buckets.open()
        if self._loads_all:
            await self._buckets.drop_empty_folders()
        self.registry.scan()

    async def begin_on_demand(self) -> None:
        """Learn what the models that are not loaded are called, and begin to unload idle ones."""
        await self._discovery.read_new_configs()
        self._tasks.spawn(rerun_on_error(self._unloader.run))

    async def rescan(self) -> None:
        """Learn which models the repositories have now, on behalf of a request. Raises Fault."""
        await self._buckets.refresh(_LISTING_WAIT_SECS)
        self.registry.rescan()

    async def load_all(self, names: list[str]) -> list[Fault]:
        """Load models side by side, and return the faults of those that failed."""
        for name in names:
            if entry := self._entries.get(name):
                entry.asked_for = True
        results = await asyncio.gather(*map(self._runner.load, names), return_exceptions=True)
        return [result for result in results if isinstance(result, Fault)]

    async def poll(self) -> None:
        """Follow the folders: load what is new or changed, and unload what is gone."""
        await self._buckets.refresh()
        self.registry.scan()
        changed, remote = [], {}
        for entry in list(self._entries.values()):
            if not entry.directories:
                await self._runner.unload(entry)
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
        try:
            await self._runner.reload(entry)
        except Fault:
            return False
        return True

    async def withdraw(self, entry: ModelEntry) -> None:
        """Unload a model whose folder is gone, in any control mode."""
        await self._runner.unload(entry)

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
        await self._runner.load(name, config or None, upload, restart=True)

    async def unload(self, name: str, dependents: bool = False) -> None:
        """Take a model out of service, without waiting for its open requests. Raises Fault.

        With `dependents`, an ensemble's steps go too, unless something else needs them.
        """
        self._require_control("unloaded")
        if entry := self._entries.get(name):
            await self._runner.unload(entry, dependents)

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
        await self._tasks.cancel()
        await self._runner.cancel_loads()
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
            lambda entry: self._runner.load_or_wait(entry, restart=False),
            lambda: self._versions.lend_slot(),
        )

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

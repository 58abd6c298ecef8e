"""Loads, reloads and unloads models. A new version serves before the old one stops."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from time import monotonic
from typing import Any

from clearspan_engines.contract.catalogue.configs import FILE_INVALID, SETTING_IGNORED
from clearspan_engines.contract.catalogue.requests import FEATURE_UNAVAILABLE, MALFORMED_REQUEST
from clearspan_engines.contract.findings import Fault

from ..metrics.custom import CustomMetrics
from ..metrics.triton import MetricsConfig
from ..scheduling.cache import ResponseCache
from ..scheduling.captor import Captor
from ..scheduling.ensemble import Ensemble
from ..scheduling.model import Model
from ..settings import Settings
from ..supervisor.environment import Environments
from ..tasks import Tasks
from ..tracing.recorder import Recorder, internal_error
from ..tracing.records import Record
from .assembly import assemble, find_steps, step_names
from .fingerprint import Stamp, stamp
from .layout import looks_like_model
from .loader import EngineLoader
from .registry import Entry, Registry
from .remotes import load_remote
from .source import ModelSource, ReadOptions, duplicate_model, model_directories, read_model
from .uploads import Uploads
from .wiring import ensemble_cycle


class Repository(Registry):
    def __init__(
        self,
        settings: Settings,
        recorder: Recorder,
        options: ReadOptions,
        metrics_config: MetricsConfig,
        cache: ResponseCache | None,
        captor: Captor,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.recorder = recorder
        self.metrics_config = metrics_config
        self.custom_metrics = CustomMetrics()
        self.captor = captor
        self._options = options
        self._cache = cache
        self._environments = Environments()
        self._uploads = Uploads()
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._load_slots = asyncio.Semaphore(settings.model_load_thread_count)
        self._loads = Tasks()
        self._drains = Tasks()
        self._closing = False

    def scan(self) -> None:
        """Learn which model folders there are. Raises OSError."""
        found = defaultdict(list)
        for repository in self.settings.model_repository:
            for directory in model_directories(repository.absolute()):
                found[directory.name].append(directory)
        for name in found:
            self.entries.setdefault(name, Entry(name))
        for name, entry in list(self.entries.items()):
            entry.directories = found.get(name, [])
            is_in_use = entry.models or entry.loading or entry.draining or entry.overridden
            if not entry.directories and not is_in_use:
                del self.entries[name]

    def rescan(self) -> None:
        try:
            self.scan()
        except OSError as error:
            message = f"a model repository cannot be listed: {error.strerror}"
            raise Fault(FILE_INVALID(message, "check that it is still mounted")) from error

    def misplaced(self) -> str:
        """The commonest first mistake: naming one model's folder as the repository."""
        for repository in self.settings.model_repository:
            if looks_like_model(repository):
                parent = repository.absolute().parent
                return f"{repository} is one model's folder; give --model-repository {parent}"
        return ""

    async def load_all(self, names: list[str]) -> list[Fault]:
        for name in names:
            if entry := self.entries.get(name):
                entry.asked_for = True
        results = await asyncio.gather(*map(self._load_apart, names), return_exceptions=True)
        return [result for result in results if isinstance(result, Fault)]

    async def poll(self) -> None:
        """Follow the folders: load what is new or changed, and unload what is gone."""
        self.scan()
        changed = []
        for entry in list(self.entries.values()):
            if not entry.directories:
                await self._unload(entry)
            elif entry.stamps.get(None) != await asyncio.to_thread(stamp, entry.directories[0]):
                changed.append(entry.name)
        await self.load_all(changed)

    async def load(self, name: str, config: str = "", files: Mapping[str, bytes] = {}) -> None:
        """A load request. Raises Fault."""
        self._require_explicit_mode("loaded")
        self.rescan()
        upload = None
        if files:
            if not config:
                message = f"the load request for model `{name[:200]}` has files but no config"
                raise Fault(MALFORMED_REQUEST(message, "add the `config` parameter"))
            upload = self._uploads.write(name, files)
            self.entries.setdefault(name, Entry(name))
        if entry := self.entries.get(name):
            entry.asked_for = True
        await self._load_apart(name, config or None, upload)

    async def unload(self, name: str, dependents: bool = False) -> None:
        """Returns when it takes no more requests. Those that it has run to their end."""
        self._require_explicit_mode("unloaded")
        if entry := self.entries.get(name):
            await self._unload(entry, dependents)

    async def answer(self, topic: str, arguments: dict[str, Any]) -> Any:
        name = arguments["model"]
        if topic == "load_model":
            return await self.load(name, arguments["config"], arguments["files"])
        if topic == "unload_model":
            return await self.unload(name, arguments["dependents"])
        return await self.is_model_ready(name, arguments["version"])

    async def is_model_ready(self, name: str, version: str) -> bool:
        try:
            return await self.find(name, version).is_ready()
        except Fault:
            return False

    def all_are_up(self) -> bool:
        wanted = [entry for entry in self.entries.values() if entry.wanted]
        return all(
            all(model.is_up() for model in entry.versions()) if entry.models else entry.loading
            for entry in wanted
        )

    async def close(self) -> None:
        self._closing = True
        await self._loads.cancel()
        await asyncio.gather(self._drains.wait(), *(model.close() for model in self.models()))
        self._environments.close()
        self._uploads.close()
        await self.captor.close()
        if self._cache is not None:
            await self._cache.close()

    async def _load_apart(self, name: str, *overrides: Any) -> None:
        """In a task of its own, so that a client that leaves does not leave half a load."""
        await asyncio.shield(self._loads.spawn(self._load(name, *overrides)))

    async def _load(self, name: str, config: str | None = None, upload: Path | None = None) -> None:
        entry = self.entries.get(name)
        if entry is None or not (upload or entry.directories):
            raise Fault(self.not_in_repository(name))
        entry.wanted = True
        entry.loading += 1
        try:
            async with self._locks[name]:
                directory = upload or entry.directories[0]
                now = await asyncio.to_thread(stamp, directory)
                is_same = now == entry.stamps.get(None) and config is None and not entry.overridden
                # An ensemble goes on, since its steps may have changed.
                if not is_same or not entry.models or isinstance(entry.models[""], Ensemble):
                    entry.stamps[None] = now
                    await self._attempt(entry, directory, config)
        finally:
            entry.loading -= 1
        self._refresh_ensembles(name)

    async def _attempt(self, entry: Entry, directory: Path, config: str | None) -> None:
        record = self.recorder.begin("load", f"load {entry.name}", entry.name)
        try:
            source = await asyncio.to_thread(read_model, directory, self._options, config)
            if len(entry.directories) > 1:
                source.findings.insert(0, duplicate_model(entry.name, entry.directories))
            if not entry.models:
                entry.source = source
            for finding in source.findings:
                self.recorder.report(finding, record)
            if source.failed:
                raise Fault(next(f for f in source.findings if f.severity == "error"))
            if source.engine == "ensemble":
                await self._load_steps(source)
                models = assemble(source, find_steps(source, self), self, self.recorder, record)
            else:
                models = await self._load_versions(entry, source, record, config is not None)
        except Exception as error:
            entry.failure = error.finding if isinstance(error, Fault) else internal_error(error)
            self.recorder.end(record, "", entry.failure)
            if self.settings.model_control_mode == "explicit":
                entry.stamps.pop(None, None)  # the same request is worth another try
            self._uploads.discard(directory)
            raise Fault(entry.failure) from None
        entry.overridden = config is not None
        self._publish(entry, source, models, record)

    async def _load_steps(self, source: ModelSource) -> None:
        if chain := await asyncio.to_thread(self._find_cycle, source, [source.name]):
            raise Fault(ensemble_cycle(source, chain))
        entries = filter(None, map(self.entries.get, step_names(source)))
        # In explicit mode a failed step is tried again. Otherwise its own load has just failed.
        is_explicit = self.settings.model_control_mode == "explicit"
        waits = [
            self._load_apart(entry.name)
            if not entry.loading and not entry.overridden and (is_explicit or not entry.wanted)
            else self._wait_for(entry)
            for entry in entries
        ]
        await asyncio.gather(*waits, return_exceptions=True)

    async def _wait_for(self, entry: Entry) -> None:
        async with self._locks[entry.name]:
            pass

    def _find_cycle(self, source: ModelSource, chain: list[str]) -> list[str] | None:
        """Read from the files, since ensembles that contain each other would wait for ever."""
        for name in step_names(source):
            if name in chain:
                return [*chain, name]
            entry = self.entries.get(name)
            if entry and entry.directories:
                step = (entry.overridden and entry.source) or read_model(
                    entry.directories[0], self._options
                )
                if cycle := self._find_cycle(step, [*chain, name]):
                    return cycle
        return None

    async def _load_versions(
        self, entry: Entry, source: ModelSource, record: Record, overridden: bool
    ) -> list[Model]:
        models: list[Model] = []
        stamps: dict[int | None, Stamp] = {}
        try:
            for version in source.versions:
                stamps[version] = await asyncio.to_thread(stamp, source.directory, version)
                old = entry.models.get(str(version))
                is_same = stamps[version] == entry.stamps.get(version)
                if old and is_same and not (overridden or entry.overridden):
                    models.append(old)
                else:
                    models.append(await self._load_version(source, version, record))
        except BaseException:
            await asyncio.gather(*(m.close() for m in models if m not in entry.versions()))
            raise
        entry.stamps |= stamps
        return models

    async def _load_version(self, source: ModelSource, version: int, record: Record) -> Model:
        if source.engine == "remote":
            return await load_remote(source, version, self.recorder, record)
        retries = self.settings.model_load_retry_count
        while True:
            try:
                async with self._load_slots:
                    return await EngineLoader(self, source, version).load(
                        self._environments, record
                    )
            except Fault:
                retries -= 1
                if retries < 0:
                    raise

    def _publish(
        self, entry: Entry, source: ModelSource, models: list[Model], record: Record
    ) -> None:
        for model in models:
            old = entry.models.get(model.version)
            if model is not old:
                model.statistics = old.statistics if old else self.metrics_config.new_statistics()
                model.statistics.load_secs = monotonic() - record.start_ns / 1e9
                self._equip(model, source, record)
        self._retire(entry, [model for model in entry.versions() if model not in models], source)
        entry.serve(models)
        entry.source, entry.failure = source, None
        self.recorder.end(record, "")
        versions = [model.version for model in models]
        self.recorder.log.write("info", "model_ready", model=entry.name, versions=versions)

    def _equip(self, model: Model, source: ModelSource, record: Record) -> None:
        model.directory = str(source.directory)
        model.captor = self.captor if self.captor.is_on else None
        for output in model.config.output:
            if output.label_filename:
                text = (source.directory / output.label_filename).read_bytes()
                model.labels[output.name] = text.decode("utf-8-sig", "replace").splitlines()
        if model.config.response_cache.enable:
            model.cache = self._cache
            if self._cache is None:
                message = f"model `{model.name}` enables `response_cache`, but there is no cache"
                hint = "start the server with --cache-config local,size=BYTES"
                finding = source.finding(SETTING_IGNORED, ("response_cache",), message, hint)
                self.recorder.report(finding, record)

    async def _unload(self, entry: Entry, dependents: bool = False) -> None:
        async with self._locks[entry.name]:
            entry.wanted = entry.asked_for = False
            entry.failure = None
            entry.stamps.clear()
            self._retire(entry, entry.versions(), None)
            entry.serve([])
        self._refresh_ensembles(entry.name)
        for name in step_names(entry.source) if dependents and entry.source else ():
            step = self.entries.get(name)
            if step and not step.asked_for and not self._ensembles_over(name):
                await self._unload(step, dependents=True)

    def _retire(self, entry: Entry, models: list[Model], successor: ModelSource | None) -> None:
        old = entry.source

        async def drain() -> None:
            while any(model.open_calls for model in models) and not self._closing:
                await asyncio.sleep(0.02)
            await asyncio.gather(*(model.close() for model in models))
            if old and (successor is None or successor.directory != old.directory):
                self._uploads.discard(old.directory)
            entry.draining -= 1

        if models:
            entry.draining += 1
            self._drains.spawn(drain())

    def _ensembles_over(self, name: str) -> list[Entry]:
        return [
            entry
            for entry in self.entries.values()
            if entry.wanted and entry.source and name in step_names(entry.source)
        ]

    def _refresh_ensembles(self, changed: str) -> None:
        """An ensemble follows its steps: down when one goes, and up again when it is back."""
        for entry in self._ensembles_over(changed):
            source, serving = entry.source, entry.models.get("")
            if entry.loading or source is None or source.failed:
                continue
            record = self.recorder.begin("load", f"load {entry.name}", entry.name)
            try:
                steps = find_steps(source, self)
                if isinstance(serving, Ensemble) and serving.is_made_of(steps):
                    self.recorder.end(record, "")
                    continue
                models = assemble(source, steps, self, self.recorder, record)
                self._publish(entry, source, models, record)
            except Fault as fault:
                entry.serve([])
                entry.failure = fault.finding
                self.recorder.end(record, "", fault.finding)
            if serving or entry.models:
                self._refresh_ensembles(entry.name)

    def _require_explicit_mode(self, verb: str) -> None:
        if (mode := self.settings.model_control_mode) != "explicit":
            finding = FEATURE_UNAVAILABLE(
                f"models cannot be {verb} on request, because --model-control-mode is {mode}",
                "start the server with --model-control-mode explicit",
            )
            finding.status = "UNAVAILABLE"  # as in Triton
            raise Fault(finding)

"""Puts models into service and takes them out. A new version serves before the old one stops."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from clearspan_engines.findings.catalogue.configs import SETTING_IGNORED
from clearspan_engines.findings.finding import Fault

from ..metrics.statistics import Statistics
from ..metrics.triton import MetricsConfig
from ..models.cache import ResponseCache
from ..models.ensemble.model import Ensemble
from ..models.model import Model
from ..storage.capture_recorder import CaptureRecorder
from ..tasks import Tasks
from ..tracing.recorder import Recorder
from ..tracing.records import Record
from .aliases import aliases_in
from .changes import load_failed, loaded
from .labels import read_labels
from .loading.ensembles import assemble, find_steps
from .model_source import ModelSource
from .registry import ModelEntry, Registry
from .uploads import Uploads

_DRAIN_POLL_SECS = 0.02


@dataclass
class Publisher:
    """Swaps the models of a registry entry, and closes the old ones when their requests end."""

    registry: Registry
    recorder: Recorder
    metrics_config: MetricsConfig
    cache: ResponseCache | None
    capture_recorder: CaptureRecorder
    uploads: Uploads
    on_drained: Callable[[ModelEntry], None]
    _drains: Tasks = field(default_factory=Tasks, init=False)
    _is_closing: bool = field(default=False, init=False)

    def publish(
        self, entry: ModelEntry, source: ModelSource, models: list[Model], record: Record
    ) -> None:
        """Serve these versions, and end the load's record. After a Fault, the old ones go on."""
        old = entry.versions()
        new = [model for model in models if model not in old]
        try:
            for model in new:
                self._configure(model, entry.statistics.get(model.version), source, record)
        except Fault:
            entry.stamps.clear()  # They describe the files of the abandoned versions.
            for model in new:
                self._drains.spawn(model.close())
            raise
        # Captures name this folder. A copy from object storage may be pruned, so they get its link.
        is_listed = entry.directories and not self.uploads.holds(source.directory)
        for model in new:
            model.directory = str(entry.directories[0] if is_listed else source.directory)
            entry.loaded_from[model.version] = source.directory
        self._retire(entry, [model for model in old if model not in models], source)
        entry.serve(models)
        entry.source, entry.failure = source, None
        entry.aliases = aliases_in(models[-1].config if models else source.config)
        self.recorder.end(record, "")
        for model in new:
            self.recorder.keep_change(loaded(model, source, record))
        versions = [model.version for model in models]
        self.recorder.log.write("info", "model_ready", model=entry.name, versions=versions)

    def withdraw(self, entry: ModelEntry, successor: ModelSource | None = None) -> None:
        """Give a model no more requests. Its open ones run to their end.

        Its uploaded files are then deleted, unless `successor` may yet be loaded from them.
        """
        self._retire(entry, entry.versions(), successor)
        entry.serve([])

    def refresh_ensembles(self, changed: str) -> None:
        """Make the ensembles above a changed model follow it: down if it went, up if it is back."""
        for entry in self.registry.ensembles_over(changed):
            source, serving = entry.source, entry.models.get("")
            for version in entry.versions():
                if isinstance(version, Ensemble):
                    version.note_steps()
            if entry.loading or source is None or source.failed:
                continue
            record = self.recorder.begin("load", f"load {entry.name}", entry.name)
            try:
                steps = find_steps(source, self.registry)
                if isinstance(serving, Ensemble) and serving.is_made_of(steps):
                    self.recorder.end(record, "")
                    continue
                models = assemble(source, steps, self.registry, self.recorder, record)
                self.publish(entry, source, models, record)
            except Fault as fault:
                self.withdraw(entry, source)
                entry.failure = fault.finding
                self.recorder.end(record, "", fault.finding)
                self.recorder.keep_change(load_failed(record))
            if serving or entry.models:
                self.refresh_ensembles(entry.name)

    async def close(self) -> None:
        """Stop every model, without waiting for its requests."""
        self._is_closing = True
        closings = (model.close() for model in self.registry.models())
        await asyncio.gather(self._drains.wait(), *closings)

    def _configure(
        self, model: Model, earlier: Statistics | None, source: ModelSource, record: Record
    ) -> None:
        """Give a new model its labels, cache and captures, and its predecessor's statistics."""
        model.labels = read_labels(source, model.config)
        model.capture_recorder = self.capture_recorder if self.capture_recorder.is_on else None
        model.statistics = earlier or self.metrics_config.new_statistics()
        model.statistics.load_secs = monotonic() - record.start_ns / 1e9
        if model.config.response_cache.enable:
            model.cache = self.cache
            if self.cache is None:
                message = f"model `{model.name}` enables `response_cache`, but there is no cache"
                hint = "start the server with --cache-config local,size=BYTES"
                finding = source.finding(SETTING_IGNORED, ("response_cache",), message, hint)
                self.recorder.report(finding, record)

    def _retire(
        self, entry: ModelEntry, models: list[Model], successor: ModelSource | None
    ) -> None:
        """Close models in the background, once no call and no retired ensemble needs them."""
        old = entry.source

        async def drain() -> None:
            while any(m.open_calls or m.holders for m in models) and not self._is_closing:
                await asyncio.sleep(_DRAIN_POLL_SECS)
            for model in models:
                model.is_closed = True  # This precedes any await, so no ensemble can hold it now.
            await asyncio.gather(*(model.close() for model in models))
            if old and (successor is None or successor.directory != old.directory):
                self.uploads.discard(old.directory)
            entry.draining -= 1
            self.on_drained(entry)

        for model in models:
            model.retire()
        if models:
            entry.draining += 1
            self._drains.spawn(drain())

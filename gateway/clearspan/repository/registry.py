"""Which models the repositories have, which of them serve, and why the others do not."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic, time

from clearspan_engines.findings.catalogue.configs import FILE_INVALID
from clearspan_engines.findings.catalogue.workers import STEP_UNAVAILABLE
from clearspan_engines.findings.finding import Code, Fault, Finding

from ..metrics.statistics import Statistics
from ..models.local import LocalModel
from ..models.model import Model
from .aliases import Aliases, is_language_model
from .directory import ModelDirectory
from .fingerprint import Stamp
from .layout import looks_like_model, models_by_name
from .model_source import ModelSource, signature_of


@dataclass
class ModelEntry:
    """All that is known about one model name, loaded or not.

    - `directories` has the folders of this name. More than one is a mistake.
    - `models` has the serving versions, and the latest once more under the empty version.
    - `loaded_at` has the time since which each version has served with its present digest.
    - `loaded_from` has the folder that each version was loaded from. For a model in object storage,
      that is a copy in the cache.
    - `stamps` has the state of each version's files when it loaded, and under None the folder's.
    - `failure` says why the last load failed.
    - `wanted` means that it should be serving, and `asked_for` that this is not just as a step.
    - `overridden` means that its config came with a load request. `uploaded` means that its files
      did too, so it stays listed with no folder.
    - `loading` counts the loads that hold or wait for `lock`, which an unload takes too.
    - `loading_since` is the monotonic time at which the latest load took the lock, and
      `last_load_secs` is how long the last one that succeeded took.
    - `draining` counts the sets of old versions that are finishing their requests.
    - `unloaded` has the versions that it used to serve.
    - `aliases` has its other names on the OpenAI routes. They are known as soon as a load begins.
    - `load_span_id` names the trace of its latest load.
    - `on_demand` means that a request loads it. `asked_for` then means that it stays loaded, and
      `statistics` has each version's counts, which go on after an unload.
    """

    name: str
    directories: list[Path] = field(default_factory=list)
    models: dict[str, Model] = field(default_factory=dict)
    loaded_at: dict[str, float] = field(default_factory=dict)
    loaded_from: dict[str, Path] = field(default_factory=dict)
    source: ModelSource | None = None
    stamps: dict[int | None, Stamp] = field(default_factory=dict)
    failure: Finding | None = None
    wanted: bool = False
    asked_for: bool = False
    overridden: bool = False
    uploaded: bool = False
    loading: int = 0
    loading_since: float = field(default_factory=monotonic)
    last_load_secs: float = 0.0
    draining: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    unloaded: list[str] = field(default_factory=list)
    aliases: Aliases = field(default_factory=Aliases)
    load_span_id: str = ""
    on_demand: bool = False
    statistics: dict[str, Statistics] = field(default_factory=dict)
    on_change: Callable[[], None] | None = None

    def __setattr__(self, name: str, value: object) -> None:
        """Announce every write, so that no part of a load can leave the front ends behind."""
        super().__setattr__(name, value)
        if self.on_change is not None:
            self.on_change()

    def versions(self) -> list[Model]:
        return [model for version, model in self.models.items() if version]

    def worker_pids(self) -> list[int]:
        models = (model for model in self.versions() if isinstance(model, LocalModel))
        return list({worker.process.pid for model in models for worker in model.pool.live()})

    def folders_in_use(self) -> set[Path]:
        """Return the folders that the serving versions, or an ensemble that waits, may read."""
        folders = {self.loaded_from[model.version] for model in self.versions()}
        return folders | ({self.source.directory} if self.source and self.wanted else set())

    def is_ensemble(self) -> bool:
        return self.source is not None and self.source.engine == "ensemble"

    def serves_openai(self) -> bool:
        """Say whether it has a language model's tensors. Before it serves, its config tells."""
        if self.models:
            return is_language_model(self.models[""].signature)
        source = self.source if self.loading or self.on_demand else None
        return source is not None and source.readable and is_language_model(signature_of(source, 1))

    def waits_for_step(self) -> bool:
        """Say whether this ensemble is down only because a step, however deep, was unloaded."""
        return self.is_down_because_of(STEP_UNAVAILABLE)

    def is_down_because_of(self, code: Code) -> bool:
        """Say whether no version serves, and the root cause of the last failure has this code."""
        failure = None if self.models else self.failure
        cause = failure and failure.context.get("cause", failure.code)
        return cause == code.name

    def serve(self, models: list[Model]) -> None:
        """Replace the serving versions. The last in the list is the latest."""
        self.unloaded = [model.version for model in self.versions()] or self.unloaded
        since = {(old.version, old.digest): self.loaded_at[old.version] for old in self.versions()}
        self.loaded_at = {m.version: since.get((m.version, m.digest), time()) for m in models}
        self.models = {model.version: model for model in models}
        if models or not self.on_demand:
            self.statistics = {model.version: model.statistics for model in models}
        if models:
            self.models[""] = models[-1]
            self.last_load_secs = max(model.statistics.load_secs for model in models)


class Registry(ModelDirectory[Model]):
    """The entries of all models, by name. Requests look models up here, and loads change it."""

    entries: dict[str, ModelEntry]

    def __init__(
        self,
        repositories: Sequence[Path],
        llm_name: str = "",
        *,
        loads_on_demand: bool = False,
        remote_models: Callable[[], Iterable[Path]] = tuple,
    ) -> None:
        """`remote_models` gives the folders of the models in object storage, as last listed."""
        super().__init__({})
        self.loads_on_demand = loads_on_demand
        self._repositories = repositories
        self._remote_models = remote_models
        self.llm_name = llm_name  # This is the model that --llm made, if there is one.
        # This callback gets a model's name whenever its entry is added, changed or to be removed.
        self.on_change: Callable[[str], None] = lambda name: None

    def ensure_entry(self, name: str) -> None:
        if name not in self.entries:
            self.entries[name] = ModelEntry(
                name, on_demand=self.loads_on_demand, on_change=lambda: self.on_change(name)
            )

    def scan(self) -> None:
        """Learn which model folders there are. Raises OSError."""
        found = models_by_name(self._repositories, self._remote_models())
        for name in found:
            self.ensure_entry(name)
        for name, entry in list(self.entries.items()):
            entry.directories = found.get(name, [])
            is_in_use = entry.models or entry.loading or entry.draining
            if not (entry.directories or entry.uploaded or is_in_use):
                del self.entries[name]

    def rescan(self) -> None:
        """Scan on behalf of a client's request, for which a failure is a Fault."""
        try:
            self.scan()
        except OSError as error:
            message = f"a model repository cannot be listed: {error.strerror}"
            raise Fault(FILE_INVALID(message, "check that it is still mounted")) from error

    def misplaced(self) -> str:
        """Return a message if a repository is really one model's folder, a common first mistake."""
        for repository in self._repositories:
            if looks_like_model(repository):
                parent = repository.absolute().parent
                return f"{repository} is one model's folder; give --model-repository {parent}"
        return ""

    def models(self) -> Iterator[Model]:
        for entry in self.entries.values():
            yield from entry.versions()

    async def is_model_ready(self, name: str, version: str) -> bool:
        try:
            return await self.find(name, version).is_ready()
        except Fault:
            return False

    def all_are_up(self) -> bool:
        """Say whether every model that should be serving is up, or is still loading.

        One that a request has loaded on demand does not count. It would otherwise keep all the
        other models' traffic away, and with it the request that would load it again.
        """
        needed = (e for e in self.entries.values() if e.asked_for or not e.on_demand)
        wanted = [e for e in needed if e.wanted and not e.waits_for_step()]
        return all(
            all(model.is_up() for model in entry.versions()) if entry.models else entry.loading
            for entry in wanted
        )

    def load_failures(self) -> dict[str, bool]:
        """Say of each model that should be serving whether its last load failed."""
        return {
            entry.name: entry.failure is not None and not entry.waits_for_step()
            for entry in self.entries.values()
            if entry.wanted or entry.failure
        }

    def ensembles_over(self, name: str) -> list[ModelEntry]:
        """List the ensembles that should be serving, and have this model as a step."""
        return [
            entry
            for entry in self.entries.values()
            if entry.wanted and entry.source and name in entry.source.step_names
        ]

    def index(self, describe: Callable[[Finding], str]) -> Iterator[dict[str, str]]:
        """Yield the rows of Triton's repository index. `describe` words a failure for clients."""
        for name, entry in sorted(self.entries.items()):
            for model in entry.versions():
                state = {"state": "READY"}
                if not model.is_up():
                    state = {"state": "UNAVAILABLE", "reason": "a worker is being restarted"}
                yield {"name": name, "version": model.version, **state}
            if entry.models:
                continue
            if entry.loading or entry.draining:
                state = {"state": "LOADING" if entry.loading else "UNLOADING"}
            elif entry.failure or entry.unloaded:
                reason = describe(entry.failure) if entry.failure else "unloaded"
                state = {"state": "UNAVAILABLE", "reason": reason}
            else:
                state = {}
            versions = entry.unloaded or (entry.source.versions if entry.source else [])
            for version in versions if state else []:
                yield {"name": name, "version": str(version), **state}
            if not (state and versions):
                yield {"name": name, **state}

"""Which models there are, and which of them serve."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clearspan_engines.findings.catalogue.configs import FILE_INVALID
from clearspan_engines.findings.catalogue.requests import MODEL_UNAVAILABLE, UNKNOWN_MODEL
from clearspan_engines.findings.catalogue.workers import STEP_UNAVAILABLE
from clearspan_engines.findings.finding import Fault, Finding, name_list, near_match

from ..models.model import Model
from .fingerprint import Stamp
from .layout import looks_like_model, models_by_name
from .model_source import ModelSource


@dataclass
class ModelEntry:
    name: str
    directories: list[Path] = field(default_factory=list)  # several only by mistake
    models: dict[str, Model] = field(default_factory=dict)  # by version; "" is the latest
    source: ModelSource | None = None
    stamps: dict[int | None, Stamp] = field(default_factory=dict)  # None is the whole folder's
    failure: Finding | None = None  # of the last load
    wanted: bool = False  # it should be serving
    asked_for: bool = False  # by name, and not just as a step
    overridden: bool = False  # its config came with a load request
    uploaded: bool = False  # its files did too, so it stays listed even with no folder
    loading: int = 0  # loads that are under way, or waiting for `lock`
    draining: int = 0  # sets of old versions that are finishing their requests
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # held by a load or an unload
    unloaded: list[str] = field(default_factory=list)  # the versions that it used to serve

    def versions(self) -> list[Model]:
        return [model for version, model in self.models.items() if version]

    def is_ensemble(self) -> bool:
        return self.source is not None and self.source.engine == "ensemble"

    def waits_for_step(self) -> bool:
        """Whether it is down only because one of its steps, however deep, was unloaded."""
        failure = None if self.models else self.failure
        cause = failure and failure.context.get("cause", failure.code)
        return cause == STEP_UNAVAILABLE.name

    def serve(self, models: list[Model]) -> None:
        self.unloaded = [model.version for model in self.versions()] or self.unloaded
        self.models = {model.version: model for model in models}
        if models:
            self.models[""] = models[-1]


class Registry:
    def __init__(self, repositories: Sequence[Path]) -> None:
        self._repositories = repositories
        self.entries: dict[str, ModelEntry] = {}

    def scan(self) -> None:
        """Learn which model folders there are. Raises OSError."""
        found = models_by_name(self._repositories)
        for name in found:
            self.entries.setdefault(name, ModelEntry(name))
        for name, entry in list(self.entries.items()):
            entry.directories = found.get(name, [])
            is_in_use = entry.models or entry.loading or entry.draining
            if not (entry.directories or entry.uploaded or is_in_use):
                del self.entries[name]

    def rescan(self) -> None:
        try:
            self.scan()
        except OSError as error:
            message = f"a model repository cannot be listed: {error.strerror}"
            raise Fault(FILE_INVALID(message, "check that it is still mounted")) from error

    def misplaced(self) -> str:
        """The commonest first mistake: naming one model's folder as the repository."""
        for repository in self._repositories:
            if looks_like_model(repository):
                parent = repository.absolute().parent
                return f"{repository} is one model's folder; give --model-repository {parent}"
        return ""

    def find(self, name: str, version: str) -> Model:
        """An empty version is the latest. Raises Fault."""
        entry = self.entries.get(name)
        if entry is not None and (
            model := entry.models.get(version) or entry.models.get(_canonical_version(version))
        ):
            return model
        raise Fault(self._why_not(name, version))

    def models(self) -> Iterator[Model]:
        for entry in self.entries.values():
            yield from entry.versions()

    async def is_model_ready(self, name: str, version: str) -> bool:
        try:
            return await self.find(name, version).is_ready()
        except Fault:
            return False

    def all_are_up(self) -> bool:
        wanted = [e for e in self.entries.values() if e.wanted and not e.waits_for_step()]
        return all(
            all(model.is_up() for model in entry.versions()) if entry.models else entry.loading
            for entry in wanted
        )

    def ensembles_over(self, name: str) -> list[ModelEntry]:
        """Those that should be serving, and have this model as a step."""
        return [
            entry
            for entry in self.entries.values()
            if entry.wanted and entry.source and name in entry.source.step_names
        ]

    def index(self, describe: Callable[[Finding], str]) -> Iterator[dict[str, str]]:
        """The rows of Triton's repository index. `describe` words a load's failure for clients."""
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

    def not_in_repository(self, name: str) -> Finding:
        known = [entry.name for entry in self.entries.values() if entry.name != name]
        meant = near_match(name, known)
        # With no `model` in its context, all unknown names count as one finding.
        return UNKNOWN_MODEL(
            f"there is no model `{name[:200]}` in the repository",
            f"did you mean `{meant}`?" if meant else f"its models are {name_list(known)}",
            requested=name,
            near_match=meant,
        )

    def _why_not(self, name: str, version: str) -> Finding:
        entry = self.entries.get(name)
        if entry is None:
            return self.not_in_repository(name)
        if served := [model.version for model in entry.versions()]:
            return UNKNOWN_MODEL(
                f"model `{name}` does not serve version `{version[:40]}`, only {', '.join(served)}",
                "leave the version out for the latest, or change `version_policy`",
                model=name,
                requested=version,
            )
        if entry.loading:
            return MODEL_UNAVAILABLE(f"model `{name}` is still loading", "try again", model=name)
        if cause := entry.failure:
            finding = MODEL_UNAVAILABLE(
                f"model `{name}` is not available: {cause.message}",
                cause.hint,
                model=name,
                where=cause.context.get("where"),
                cause=cause.code,
            )
            return finding.with_origin_of(cause)
        hint = f"load it with POST /v2/repository/models/{name}/load, or with --load-model"
        return UNKNOWN_MODEL(f"model `{name}` is not loaded", hint, model=name)


def _canonical_version(version: str) -> str:
    """Triton reads a version as a number, so `01` is version 1. Its -1 means the latest."""
    return "" if version == "-1" else version.lstrip("0") or "0"

"""Finds the model that a request names, or says why it does not serve.

The registry is a directory of the models themselves. A front-end process has a directory of their
descriptions, so both give a client the same answer.
"""

from collections.abc import Mapping
from time import monotonic
from typing import Generic, Protocol, TypeVar

from clearspan_engines.findings.catalogue.requests import MODEL_UNAVAILABLE, UNKNOWN_MODEL
from clearspan_engines.findings.finding import Fault, Finding, name_list, near_match
from clearspan_engines.protocol.signature import Signature

from ..workers.retry_after import load_remaining_secs, with_retry_after
from .aliases import Aliases


class Described(Protocol):
    """What a front end needs to know of one version of a model."""

    signature: Signature

    def labels_of(self, output: str) -> list[str]: ...


Served = TypeVar("Served", bound=Described, covariant=True)


class Listed(Protocol[Served]):
    """The parts of a `registry.ModelEntry` that a look-up needs. That class documents them."""

    name: str
    failure: Finding | None
    wanted: bool
    loading: int
    loading_since: float
    last_load_secs: float
    aliases: Aliases

    @property
    def models(self) -> Mapping[str, Served]: ...

    def serves_openai(self) -> bool: ...


class ModelDirectory(Generic[Served]):
    """Looks models up in `entries`, which its owner keeps up to date."""

    loads_on_demand = False

    def __init__(self, entries: Mapping[str, Listed[Served]]) -> None:
        self.entries = entries

    def find(self, name: str, version: str) -> Served:
        """Find a serving model, or raise a Fault that says why not. No version means the latest."""
        try:
            return self.entries[name].models[version]
        except KeyError:
            entry = self.entries.get(name)
        if entry is not None and (model := entry.models.get(_canonical_version(version))):
            return model
        raise Fault(self.why_not_serving(name, version))

    def resolve_alias(self, name: str) -> str:
        """Return the name of the model that `name` stands for, or `name` if it is no alias.

        A model's own name always wins. Of the models that share an alias, one that serves comes
        first, then one that should, and then the first by name.
        """
        if name in self.entries:
            return name
        holders = [entry for entry in self.entries.values() if name in entry.aliases]
        if not holders:
            return name
        return min(holders, key=lambda entry: (not entry.models, not entry.wanted, entry.name)).name

    def only_openai_model(self) -> str:
        """Name the one model that takes OpenAI requests. With none or several, return ""."""
        names = [entry.name for entry in self.entries.values() if entry.serves_openai()]
        return names[0] if len(names) == 1 else ""

    def not_in_repository(self, name: str) -> Finding:
        """Make the finding for a model name that no repository has."""
        known = [entry.name for entry in self.entries.values() if entry.name != name]
        meant = near_match(name, known)
        # With no `model` in its context, all unknown names count as one finding.
        return UNKNOWN_MODEL(
            f"there is no model `{name[:200]}` in the repository",
            f"did you mean `{meant}`?" if meant else f"its models are {name_list(known)}",
            requested=name,
            near_match=meant,
        )

    def why_not_serving(self, name: str, version: str) -> Finding:
        """Make the finding for a model, or a version of one, that `find` does not find."""
        entry = self.entries.get(name)
        if entry is None:
            return self.not_in_repository(name)
        if served := [version for version in entry.models if version]:
            return UNKNOWN_MODEL(
                f"model `{name}` does not serve version `{version[:40]}`, only {', '.join(served)}",
                "leave the version out for the latest, or change `version_policy`",
                model=name,
                requested=version,
            )
        if entry.loading:
            secs = load_remaining_secs(monotonic() - entry.loading_since, entry.last_load_secs)
            message = f"model `{name}` is still loading"
            return with_retry_after(MODEL_UNAVAILABLE(message, "try again", model=name), secs)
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
        if self.loads_on_demand:
            hint = "it loads when a request asks for an inference, its metadata or its config"
        return UNKNOWN_MODEL(f"model `{name}` is not loaded", hint, model=name)


def _canonical_version(version: str) -> str:
    """Triton reads a version as a number, so `01` is version 1. Its -1 means the latest."""
    return "" if version == "-1" else version.lstrip("0") or "0"

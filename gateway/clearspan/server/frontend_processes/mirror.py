"""Keeps a copy of the registry's listings in every front-end process.

A front end looks a model up for each request, and cannot wait for the scheduler to answer. A copy
can be a moment out of date. So each set of changes has a *generation*, and the scheduler reroutes a
request that was decoded under an earlier one.
"""

import asyncio
import pickle
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.signature import Signature

from ...models.model import Model
from ...repository.aliases import Aliases
from ...repository.directory import ModelDirectory
from ...repository.registry import ModelEntry, Registry
from .counters import MAX_COUNTED_MODELS
from .messages import ModelsChanged


class VersionListing(Struct):
    """A front-end process's copy of one model version's signature and labels."""

    signature: Signature
    labels: dict[str, list[str]]

    def labels_of(self, output: str) -> list[str]:
        return self.labels.get(output, [])


class ModelListing(Struct):
    """A copy of a `ModelEntry`. `number` is its place in the shared counters, or 0."""

    name: str
    number: int
    models: dict[str, VersionListing]
    failure: Finding | None
    wanted: bool
    loading: int
    loading_since: float
    last_load_secs: float
    aliases: Aliases
    is_language_model: bool

    def serves_openai(self) -> bool:
        return self.is_language_model


class MirrorSource:
    """Watches the registry in the scheduler, and sends its changes to the front ends."""

    def __init__(self, registry: Registry, broadcast: Callable[[ModelsChanged], None]) -> None:
        self.generation = 0
        # A number is never used again, because bytes may be counted under it after an unload.
        self.numbers: dict[str, int] = {}
        self.changed: dict[str, None] = {}  # The order is kept, since messages list the models.
        self._registry = registry
        self._broadcast = broadcast
        self._published: dict[str, ModelListing | None] = {}
        registry.on_change = self._note_change

    def everything(self) -> ModelsChanged:
        """Make the message that brings a new process up to date."""
        return ModelsChanged(self.generation, pickle.dumps(self._published))

    def publish(self) -> None:
        """Send the changes now, and not at the end of this turn of the loop."""
        if not self.changed:
            return
        entries = self._registry.entries
        # An ensemble has the labels of its steps, so it may change with any model.
        names = [*self.changed, *(name for name, entry in entries.items() if entry.is_ensemble())]
        self.changed.clear()
        listings = {name: self._listing(entries.get(name)) for name in names}
        changes = {name: new for name, new in listings.items() if new != self._published.get(name)}
        if changes:
            self.generation += 1
            self._published = _updated(self._published, changes)
            self._broadcast(ModelsChanged(self.generation, pickle.dumps(changes)))

    def _note_change(self, name: str) -> None:
        if not self.changed:
            asyncio.get_running_loop().call_soon(self.publish)
        self.changed[name] = None

    def _listing(self, entry: ModelEntry | None) -> ModelListing | None:
        if entry is None:
            return None
        if len(self.numbers) < MAX_COUNTED_MODELS:
            self.numbers.setdefault(entry.name, len(self.numbers) + 1)
        return ModelListing(
            entry.name,
            self.numbers.get(entry.name, 0),
            {version: _version_listing(model) for version, model in entry.models.items()},
            entry.failure,
            entry.wanted,
            entry.loading,
            entry.loading_since,
            entry.last_load_secs,
            entry.aliases,
            entry.serves_openai(),
        )


class MirroredDirectory(ModelDirectory[VersionListing]):
    """A front-end process's copy of the registry, which `ModelsChanged` messages update."""

    def __init__(self) -> None:
        super().__init__({})
        self.generation = 0
        self.numbers: dict[str, int] = {}

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def apply(self, message: ModelsChanged) -> None:
        changes = pickle.loads(message.pickled)
        self.numbers |= {name: listing.number for name, listing in changes.items() if listing}
        # The table is replaced and not edited, because threads that decode large bodies read it.
        self.entries = _updated(dict(self.entries), changes)
        self.generation = message.generation


def _version_listing(model: Model) -> VersionListing:
    labels = {output: model.labels_of(output) for output in model.signature.outputs}
    return VersionListing(model.signature, labels)


def _updated(listings: dict[str, Any], changes: dict[str, ModelListing | None]) -> dict[str, Any]:
    """Apply changes, in which None removes a model."""
    return {name: listing for name, listing in (listings | changes).items() if listing}

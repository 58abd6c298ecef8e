"""GET /v1/models."""

import time
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Response

from ...repository.registry import ModelEntry, Registry
from ..json_response import json_response
from .tensors import check_served


def model_routes(registry: Registry) -> APIRouter:
    router = APIRouter()
    started = int(time.time())

    def describe(name: str, entry: ModelEntry) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": started, "owned_by": "clearspan"}
        if name != entry.name and name in entry.aliases.adapters:
            card["parent"] = next(listed_names(entry, registry), entry.name)
        return card

    @router.get("/v1/models")
    async def list_models() -> Response:
        served = [entry for entry in registry.entries.values() if entry.models or entry.on_demand]
        # Many clients take the first model in the list, so that is the one of --llm.
        served.sort(key=lambda entry: (entry.name != registry.llm_name, entry.name))
        cards = [
            describe(name, entry)
            for entry in served
            if entry.serves_openai()
            for name in listed_names(entry, registry)
        ]
        return json_response({"object": "list", "data": cards})

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        own_name = registry.resolve_alias(name)
        entry = registry.entries.get(own_name)
        if not (entry and entry.on_demand and entry.serves_openai()):
            check_served(registry.find(own_name, "").signature)
        return json_response(describe(name, registry.entries[own_name]))

    return router


def listed_names(entry: ModelEntry, registry: Registry) -> Iterator[str]:
    """Yield a model's served names, its own name and its adapters, if they lead to it."""
    names = [name for name in entry.aliases.names if registry.resolve_alias(name) == entry.name]
    # The own name of --llm's model is made up, and a chat program would offer it as a second model.
    if not names or entry.name != registry.llm_name:
        names.append(entry.name)
    names += (name for name in entry.aliases.adapters if registry.resolve_alias(name) == entry.name)
    yield from dict.fromkeys(names)

"""GET /v1/models."""

import time
from typing import Any

from fastapi import APIRouter, Response

from ...models.model import Model
from ...repository.registry import Registry
from ..kserve_http.routes import json_response
from .tensors import check_served, is_served


def model_routes(registry: Registry) -> APIRouter:
    router = APIRouter()
    started = int(time.time())

    def describe(model: Model) -> dict[str, Any]:
        return {"id": model.name, "object": "model", "created": started, "owned_by": "clearspan"}

    @router.get("/v1/models")
    async def list_models() -> Response:
        latest = {model.name: model for model in registry.models()}
        served = [model for _, model in sorted(latest.items()) if is_served(model.signature)]
        return json_response({"object": "list", "data": list(map(describe, served))})

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        model = registry.find(name, "")
        check_served(model.signature)
        return json_response(describe(model))

    return router

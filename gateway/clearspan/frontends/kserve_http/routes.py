"""KServe v2 and Triton's extensions over HTTP, apart from inference."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
from fastapi import APIRouter, Depends, Request, Response

from clearspan_engines.findings.catalogue.requests import MODEL_UNAVAILABLE
from clearspan_engines.findings.finding import Fault

from ...repository.config.json_form import config_to_json
from .. import management as control
from ..gateway import Gateway
from ..offload import compute
from .management_format import Control, Index, Region, read_body, read_load_parameters

T = TypeVar("T")
_MODEL = "/v2/models/{model}"
_VERSION = "/v2/models/{model}/versions/{version}"


def json_response(document: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(document), status, media_type="application/json")


async def _read(gateway: Gateway, request: Request, read: Callable[[bytes, int], T]) -> T:
    # asgi.py delivers the whole body as one message. `request.body()` would copy it on the loop.
    body = (await request.receive())["body"]
    work = partial(compute, len(body), read, body, gateway.settings.max_json_depth)
    return await gateway.offloader.run(control.MANAGEMENT_LANE, work)


async def _body(gateway: Gateway, request: Request, kind: type[T]) -> T:
    return await _read(gateway, request, partial(read_body, kind))


def _name_and_version(request: Request) -> tuple[str, str]:
    return request.path_params.get("model", ""), request.path_params.get("version", "")


def restrictions(gateway: Gateway, api: str) -> list[Any]:
    """What a router depends on, if its routes belong to that group of --http-restricted-api."""

    async def check(request: Request) -> None:
        if refusal := gateway.access.check_http(api, dict(request.scope["headers"])):
            gateway.recorder.report_alone(refusal.finding)
            raise refusal

    return [Depends(check)] if gateway.settings.http_restricted_api else []


def management_routes(gateway: Gateway) -> APIRouter:
    routes = APIRouter()
    for api, add in (
        ("health", _add_health),
        ("statistics", _add_statistics),  # before metadata, to which `stats` is a model's name
        ("metadata", _add_metadata),
        ("model-config", _add_config),
        ("model-repository", _add_repository),
        ("shared-memory", _add_shared_memory),
        ("trace", _add_trace),
        ("logging", _add_logging),
    ):
        router = APIRouter(dependencies=restrictions(gateway, api))
        add(router, gateway)
        routes.include_router(router)
    return routes


def _add_health(router: APIRouter, gateway: Gateway) -> None:
    @router.get("/v2/health/live")
    async def live() -> Response:
        return Response()

    @router.get("/v2/health/ready")
    async def ready() -> Response:
        return Response(status_code=200 if gateway.is_ready() else 400)

    @router.get(f"{_MODEL}/ready")
    @router.get(f"{_VERSION}/ready")
    async def model_ready(request: Request) -> Response:
        model = gateway.repository.find(*_name_and_version(request))
        if not gateway.is_starting() and await model.is_ready():
            return Response()
        message = f"model `{model.name}` is loaded but not ready"
        hint = "the server is starting, a worker is being restarted, or its `is_ready` says no"
        return json_response(gateway.errors.document(MODEL_UNAVAILABLE(message, hint), None), 400)


def _add_statistics(router: APIRouter, gateway: Gateway) -> None:
    @router.get("/v2/models/stats")
    @router.get(f"{_MODEL}/stats")
    @router.get(f"{_VERSION}/stats")
    async def statistics(request: Request) -> Response:
        return json_response(control.model_statistics(gateway, *_name_and_version(request)))


def _add_metadata(router: APIRouter, gateway: Gateway) -> None:
    @router.get("/v2")
    @router.get("/v2/")
    async def server_metadata() -> Response:
        return json_response(control.server_metadata(gateway))

    @router.get(_MODEL)
    @router.get(_VERSION)
    async def metadata(request: Request) -> Response:
        return json_response(control.model_metadata(gateway, *_name_and_version(request)))


def _add_config(router: APIRouter, gateway: Gateway) -> None:
    @router.get(f"{_MODEL}/config")
    @router.get(f"{_VERSION}/config")
    async def config(request: Request) -> Response:
        model = gateway.repository.find(*_name_and_version(request))
        return json_response(config_to_json(model.config))


def _add_repository(router: APIRouter, gateway: Gateway) -> None:
    @router.post("/v2/repository/index")
    async def index(request: Request) -> Response:
        ready_only = (await _body(gateway, request, Index)).ready
        return json_response(control.repository_index(gateway, ready_only=ready_only))

    @router.post("/v2/repository/models/{model}/load")
    async def load(model: str, request: Request) -> Response:
        parameters = await _read(gateway, request, read_load_parameters)
        try:
            await control.load_model(gateway, model, parameters)
        except Fault as fault:
            # The model is at fault, not the server, and Triton's clients expect a 400.
            if fault.finding.status != "INTERNAL":
                raise
            return json_response(gateway.errors.document(fault.finding, None), 400)
        return Response()

    @router.post("/v2/repository/models/{model}/unload")
    async def unload(model: str, request: Request) -> Response:
        parameters = (await _body(gateway, request, Control)).parameters
        await gateway.repository.unload(model, parameters.get("unload_dependents") is True)
        return Response()


def _add_shared_memory(router: APIRouter, gateway: Gateway) -> None:
    system, cuda = "/v2/systemsharedmemory", "/v2/cudasharedmemory"

    @router.get(f"{system}/status")
    @router.get(f"{system}/region/{{name}}/status")
    async def status(request: Request) -> Response:
        return json_response(gateway.regions.status(request.path_params.get("name", "")))

    @router.post(f"{system}/region/{{name}}/register")
    async def register(name: str, request: Request) -> Response:
        region = await _body(gateway, request, Region)
        gateway.regions.register(name, region.key, region.offset, region.byte_size)
        return Response()

    @router.post(f"{system}/unregister")
    @router.post(f"{system}/region/{{name}}/unregister")
    async def unregister(request: Request) -> Response:
        gateway.regions.unregister(request.path_params.get("name", ""))
        return Response()

    # Clients clear both kinds before they start, whichever they use.
    @router.get(f"{cuda}/status")
    @router.post(f"{cuda}/unregister")
    @router.post(f"{cuda}/region/{{name}}/unregister")
    async def no_cuda_regions() -> Response:
        return json_response([])

    @router.get(f"{cuda}/region/{{name}}/status")
    @router.post(f"{cuda}/region/{{name}}/register")
    async def cuda_region() -> Response:
        raise control.no_cuda_shared_memory()


async def _changes(gateway: Gateway, request: Request) -> dict[str, Any]:
    return await _body(gateway, request, dict[str, Any]) if request.method == "POST" else {}


def _add_trace(router: APIRouter, gateway: Gateway) -> None:
    @router.api_route("/v2/trace/setting", methods=["GET", "POST"])
    @router.api_route(f"{_MODEL}/trace/setting", methods=["GET", "POST"])
    async def trace(request: Request) -> Response:
        model, _ = _name_and_version(request)
        changes = await _changes(gateway, request)
        return json_response(control.trace_settings(gateway, model, changes))


def _add_logging(router: APIRouter, gateway: Gateway) -> None:
    @router.api_route("/v2/logging", methods=["GET", "POST"])
    async def logging(request: Request) -> Response:
        return json_response(gateway.log_settings.update(await _changes(gateway, request)))

"""KServe v2 and Triton's extensions over HTTP, apart from inference."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response

from clearspan_engines.findings.catalogue.requests import MODEL_UNAVAILABLE
from clearspan_engines.findings.finding import Fault

from ...repository.config.json_form import config_to_json
from ..exchange import FrontendContext
from ..json_response import json_response
from ..management import MANAGEMENT_QUEUE, Management, no_cuda_shared_memory
from ..management_failures import ManagementFailures
from ..offload import compute
from .management_format import (
    ControlRequest,
    IndexRequest,
    RegionRequest,
    read_body,
    read_load_parameters,
)

T = TypeVar("T")
_MODEL = "/v2/models/{model}"
_VERSION = "/v2/models/{model}/versions/{version}"


async def _read(api: Management, request: Request, read: Callable[[bytes, int], T]) -> T:
    # asgi.py delivers the whole body as one message. `request.body()` would copy it on the loop.
    body = (await request.receive())["body"]
    work = partial(compute, len(body), read, body, api.settings.max_json_depth)
    return await api.offloader.run(MANAGEMENT_QUEUE, work)


async def _body(api: Management, request: Request, kind: type[T]) -> T:
    return await _read(api, request, partial(read_body, kind))


def _name_and_version(request: Request) -> tuple[str, str]:
    return request.path_params.get("model", ""), request.path_params.get("version", "")


def group_router(context: FrontendContext, group: str) -> APIRouter:
    """Make a router for a group of --http-restricted-api. Its tag tells /openapi.json the group."""

    async def check(request: Request) -> None:
        if refusal := context.access.check_http(group, dict(request.scope["headers"])):
            context.core.report(refusal.finding)
            raise refusal

    checks = [Depends(check)] if context.settings.http_restricted_api else []
    return APIRouter(dependencies=checks, tags=[group])


def management_routes(context: FrontendContext, api: Management) -> APIRouter:
    """Make the router for all these routes, each group behind its own restriction."""
    routes = APIRouter()
    failures = ManagementFailures(context.core.report, api.registry)
    for group, add in (
        ("health", _add_health),
        # This precedes metadata, which would take /v2/models/stats for a model called `stats`.
        ("statistics", _add_statistics),
        ("metadata", _add_metadata),
        ("model-config", _add_config),
        ("model-repository", partial(_add_repository, failures)),
        ("shared-memory", partial(_add_shared_memory, failures)),
        ("trace", partial(_add_trace, failures)),
        ("logging", partial(_add_logging, failures)),
    ):
        router = group_router(context, group)
        add(router, api)
        routes.include_router(router)
    return routes


def _add_health(router: APIRouter, api: Management) -> None:
    @router.get("/v2/health/live")
    async def live() -> Response:
        return Response()

    @router.get("/v2/health/ready")
    async def ready() -> Response:
        return Response(status_code=200 if api.is_ready() else 400)

    @router.get("/health")
    async def health() -> Response:
        """Answer the same question with the statuses that vLLM's probes and routers expect."""
        return Response(status_code=200 if api.is_ready() else 503)

    @router.get(f"{_MODEL}/ready")
    @router.get(f"{_VERSION}/ready")
    async def model_ready(request: Request) -> Response:
        model = api.registry.find(*_name_and_version(request))
        if await api.is_model_ready(model.name, model.version):
            return Response()
        message = f"model `{model.name}` is loaded but not ready"
        hint = "the server is starting, a worker is being restarted, or its `is_ready` says no"
        return json_response(api.errors.document(MODEL_UNAVAILABLE(message, hint), None), 400)


def _add_statistics(router: APIRouter, api: Management) -> None:
    @router.get("/v2/models/stats")
    @router.get(f"{_MODEL}/stats")
    @router.get(f"{_VERSION}/stats")
    async def statistics(request: Request) -> Response:
        return json_response(api.model_statistics(*_name_and_version(request)))


def _add_metadata(router: APIRouter, api: Management) -> None:
    @router.get("/v2")
    @router.get("/v2/", include_in_schema=False)
    async def server_metadata() -> Response:
        return json_response(api.server_metadata())

    @router.get(_MODEL)
    @router.get(_VERSION)
    async def metadata(request: Request) -> Response:
        name, version = _name_and_version(request)
        await api.load_on_demand(name)
        return json_response(api.model_metadata(name, version))


def _add_config(router: APIRouter, api: Management) -> None:
    @router.get(f"{_MODEL}/config")
    @router.get(f"{_VERSION}/config")
    async def config(request: Request) -> Response:
        name, version = _name_and_version(request)
        await api.load_on_demand(name)
        return json_response(config_to_json(api.registry.find(name, version).config))


def _add_repository(failures: ManagementFailures, router: APIRouter, api: Management) -> None:
    @router.post("/v2/repository/index")
    async def index(request: Request) -> Response:
        with failures.recorded("RepositoryIndex"):
            ready_only = (await _body(api, request, IndexRequest)).ready
            return json_response(await api.repository_index(ready_only=ready_only))

    @router.post("/v2/repository/models/{model}/load")
    async def load(model: str, request: Request) -> Response:
        with failures.recorded("RepositoryModelLoad"):
            parameters = await _read(api, request, read_load_parameters)
        try:
            with failures.recorded("RepositoryModelLoad"):
                await api.load_model(model, parameters)
        except Fault as fault:
            # The model is at fault, not the server, and Triton's clients expect a 400.
            if fault.finding.status != "INTERNAL":
                raise
            return json_response(api.errors.document(fault.finding, None), 400)
        return Response()

    @router.post("/v2/repository/models/{model}/unload")
    async def unload(model: str, request: Request) -> Response:
        with failures.recorded("RepositoryModelUnload"):
            parameters = (await _body(api, request, ControlRequest)).parameters
            await api.repository.unload(model, parameters.get("unload_dependents") is True)
        return Response()


def _add_shared_memory(failures: ManagementFailures, router: APIRouter, api: Management) -> None:
    system, cuda = "/v2/systemsharedmemory", "/v2/cudasharedmemory"

    @router.get(f"{system}/status")
    @router.get(f"{system}/region/{{name}}/status")
    async def status(request: Request) -> Response:
        return json_response(api.regions.status(request.path_params.get("name", "")))

    @router.post(f"{system}/region/{{name}}/register")
    async def register(name: str, request: Request) -> Response:
        with failures.recorded("SystemSharedMemoryRegister"):
            region = await _body(api, request, RegionRequest)
            api.regions.register(name, region.key, region.offset, region.byte_size)
        return Response()

    @router.post(f"{system}/unregister")
    @router.post(f"{system}/region/{{name}}/unregister")
    async def unregister(request: Request) -> Response:
        api.regions.unregister(request.path_params.get("name", ""))
        return Response()

    # Clients clear both kinds before they start, whichever they use.
    @router.get(f"{cuda}/status")
    @router.post(f"{cuda}/unregister")
    @router.post(f"{cuda}/region/{{name}}/unregister")
    async def no_cuda_regions() -> Response:
        return json_response([])

    @router.get(f"{cuda}/region/{{name}}/status")
    async def cuda_status() -> Response:
        raise no_cuda_shared_memory()

    @router.post(f"{cuda}/region/{{name}}/register")
    async def cuda_register() -> Response:
        with failures.recorded("CudaSharedMemoryRegister"):
            raise no_cuda_shared_memory()


def _add_trace(failures: ManagementFailures, router: APIRouter, api: Management) -> None:
    @router.get("/v2/trace/setting")
    @router.get(f"{_MODEL}/trace/setting")
    async def trace(request: Request) -> Response:
        model, _ = _name_and_version(request)
        return json_response(api.update_trace_settings(model, {}))

    @router.post("/v2/trace/setting")
    @router.post(f"{_MODEL}/trace/setting")
    async def update_trace(request: Request) -> Response:
        model, _ = _name_and_version(request)
        with failures.recorded("TraceSetting"):
            changes = await _body(api, request, dict[str, Any])
            return json_response(api.update_trace_settings(model, changes))


def _add_logging(failures: ManagementFailures, router: APIRouter, api: Management) -> None:
    @router.get("/v2/logging")
    @router.post("/v2/logging")
    async def logging(request: Request) -> Response:
        with failures.recorded("LogSettings"):
            changes = await _body(api, request, dict[str, Any]) if request.method == "POST" else {}
            return json_response(api.log_settings.update(changes))

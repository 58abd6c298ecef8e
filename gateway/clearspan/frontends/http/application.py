"""The FastAPI applications: all of the HTTP port but inference, and the metrics port."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from clearspan_engines.findings.catalogue.requests import MALFORMED_REQUEST, UNKNOWN_ROUTE
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.openai import OPENAI_ROUTES

from ..errors import HTTP_STATUS, ErrorFormat, advice_headers
from ..exchange import FrontendContext
from ..json_response import json_response
from ..kserve_http.routes import group_router, management_routes
from ..management import MANAGEMENT_QUEUE, Management
from ..offload import leave_loop
from ..openai.errors import error_for_path
from ..openai.models import model_routes
from ..scrape import Scraper
from ..wrong_port import PortName, WrongPortReporter


def main_application(
    context: FrontendContext, api: Management, debug_routers: Iterable[APIRouter]
) -> FastAPI:
    """Make the application for all routes of the HTTP port but those of inference."""
    application = _application(context, "http")
    application.include_router(management_routes(context, api))
    metadata = group_router(context, "metadata")
    metadata.include_router(model_routes(api.registry))
    _add_openapi(metadata, context, application)
    application.include_router(metadata)
    for router in debug_routers:
        application.include_router(router)
    return application


def _add_openapi(router: APIRouter, context: FrontendContext, application: FastAPI) -> None:
    @cache
    def encoded() -> bytes:
        leave_loop()
        from .openapi.document import openapi_document  # Start-up need not pay for this.

        return msgspec.json.encode(openapi_document(context, application.routes))

    @router.get("/openapi.json")
    async def openapi() -> Response:
        body = await context.offloader.run(MANAGEMENT_QUEUE, encoded)
        return Response(body, media_type="application/json")


def metrics_application(scraper: Scraper, context: FrontendContext) -> FastAPI:
    """Make the application for the metrics port."""
    application = _application(context, "metrics")

    @application.get("/metrics")
    @application.get("/metrics/")
    async def metrics(request: Request) -> Response:
        body, media_type = await scraper.page(request.headers.get("accept", ""))
        return Response(body, media_type=media_type)

    return application


def _application(context: FrontendContext, port: PortName) -> FastAPI:
    application = FastAPI(openapi_url=None, redirect_slashes=False)
    respond = partial(_error_response, context.errors, WrongPortReporter(context, port))
    for kind in (Fault, HTTPException, RequestValidationError):
        application.add_exception_handler(kind, respond)
    return application


async def _error_response(
    errors: ErrorFormat, wrong_port: WrongPortReporter, request: Request, error: Any
) -> Response:
    finding: Finding
    status = 0
    if isinstance(error, Fault):
        finding = error.finding
    elif isinstance(error, RequestValidationError):
        first = error.errors()[0]
        message = f"the parameter `{first['loc'][-1]}` is not valid: {first['msg']}"
        finding = MALFORMED_REQUEST(message, "correct it, or leave it out")
    else:
        status = error.status_code
        target, peer = request.scope["raw_path"], request.scope["client"][0]
        misdirected = wrong_port.check_unknown_route(target, peer)
        finding = misdirected or _unknown_route(request, error, wrong_port.name)
    document = error_for_path(request.scope["path"], finding, errors)
    response = json_response(document, status or HTTP_STATUS[finding.status])
    response.headers.update(advice_headers(finding))
    return response


def _unknown_route(request: Request, error: HTTPException, port: PortName) -> Finding:
    hint = "inference is POST /v2/models/NAME/infer, /generate or /generate_stream"
    name = request.scope["path"].rstrip("/").removeprefix("/v1")
    if meant := next((path for path in OPENAI_ROUTES if path.removeprefix("/v1") == name), None):
        hint = f"the OpenAI API has POST {meant}; a client's base URL ends in /v1"
    elif request.scope["path"].startswith("/v1/"):
        hint = f"the OpenAI API has GET /v1/models, and POST {', '.join(OPENAI_ROUTES)}"
    if port == "metrics":
        hint = "this port serves only GET /metrics"
    elif allowed := (error.headers or {}).get("Allow"):
        hint = f"this path takes {allowed}; {hint}"
    message = f"there is no endpoint {request.method} {request.scope['path'][:200]}"
    return UNKNOWN_ROUTE(message, hint)

"""The FastAPI applications: all of the HTTP port but inference, and the metrics port."""

from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from clearspan_engines.findings.catalogue.requests import MALFORMED_REQUEST, UNKNOWN_ROUTE
from clearspan_engines.findings.finding import Fault, Finding

from ..debug.captures import capture_routes
from ..debug.routes import debug_routes
from ..errors import HTTP_STATUS, ErrorFormat
from ..gateway import Gateway
from ..kserve_http.routes import json_response, management_routes, restrictions
from ..openai.errors import error_at
from ..openai.models import model_routes


def main_application(gateway: Gateway) -> FastAPI:
    application = _application(gateway)
    application.include_router(management_routes(gateway))
    application.include_router(
        model_routes(gateway), dependencies=restrictions(gateway, "metadata")
    )
    application.include_router(debug_routes(gateway))
    application.include_router(capture_routes(gateway))
    return application


def metrics_application(gateway: Gateway) -> FastAPI:
    application = _application(gateway)

    @application.get("/metrics")
    @application.get("/metrics/")
    async def metrics(request: Request) -> Response:
        body, media_type = await gateway.scraper.page(request.headers.get("accept", ""))
        return Response(body, media_type=media_type)

    return application


def _application(gateway: Gateway) -> FastAPI:
    application = FastAPI(openapi_url=None, redirect_slashes=False)
    for kind in (Fault, HTTPException, RequestValidationError):
        application.add_exception_handler(kind, partial(_error_response, gateway.errors))
    return application


async def _error_response(errors: ErrorFormat, request: Request, error: Any) -> Response:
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
        finding = UNKNOWN_ROUTE(
            f"there is no endpoint {request.method} {request.scope['path'][:200]}",
            "inference is POST /v2/models/NAME/infer, /generate or /generate_stream",
        )
    document = error_at(request.scope["path"], finding, errors)
    response = json_response(document, status or HTTP_STATUS[finding.status])
    if finding.status == "UNAUTHENTICATED":
        response.headers["www-authenticate"] = "Bearer"
    return response

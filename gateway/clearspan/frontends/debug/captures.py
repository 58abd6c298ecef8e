"""The debug API's routes for `replay`."""

from fastapi import APIRouter, Request, Response

from clearspan_engines.findings.catalogue.requests import TOKEN_REQUIRED
from clearspan_engines.findings.catalogue.workers import STORE_DEGRADED
from clearspan_engines.findings.finding import Fault

from ...storage.blocks import StoreError
from ...storage.capture_recorder import CaptureRecorder
from ...storage.captures import not_captured
from ...tracing.schema import SCHEMA
from ..kserve_http.routes import json_response
from ..server_state import ServerState
from .access import DebugAccess, guarded_router, has_token


def capture_routes(
    access: DebugAccess, captures: CaptureRecorder, mode: str, state: ServerState
) -> APIRouter:
    router = guarded_router(access)

    @router.get("/captures/{span_id}")
    async def capture(span_id: str, request: Request) -> Response:
        if not has_token(access, request):
            hint = "the CLI takes --token or CLEARSPAN_DEBUG_TOKEN"
            raise Fault(TOKEN_REQUIRED("captured tensors need the debug token", hint))
        try:
            data = await captures.read(span_id)
        except StoreError as error:
            message = f"the captures cannot be read: {error}"
            raise Fault(STORE_DEGRADED(message, "check the disk under --state-dir")) from error
        if data is None:
            raise Fault(not_captured(span_id, mode))
        return Response(data, media_type="application/vnd.msgpack")

    @router.get("/ports")
    async def ports() -> Response:
        """List the ports, since `replay` sends a stream over gRPC and cannot guess its port."""
        return json_response({"schema": SCHEMA, "ports": state.ports})

    return router

"""The debug API's routes for the captures, which `replay`, `verify` and `tune` read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from clearspan_engines.findings.catalogue.requests import TOKEN_REQUIRED
from clearspan_engines.findings.catalogue.workers import STORE_DEGRADED
from clearspan_engines.findings.finding import Fault

from ...storage.blocks import StoreError
from ...storage.capture_recorder import CaptureRecorder
from ...storage.captures import MAX_LISTED, not_captured, store_hint
from ...tracing.schema import SCHEMA
from ..json_response import json_response
from ..server_state import ServerState
from .access import DebugAccess, guarded_router, has_token


def capture_routes(
    access: DebugAccess, captures: CaptureRecorder, mode: str, state: ServerState
) -> APIRouter:
    router = guarded_router(access)

    @contextmanager
    def reading(request: Request) -> Iterator[None]:
        if not has_token(access, request):
            hint = "the CLI takes --token or CLEARSPAN_DEBUG_TOKEN"
            raise Fault(TOKEN_REQUIRED("captured tensors need the debug token", hint))
        try:
            yield
        except StoreError as error:
            message = f"the captures cannot be read: {error}"
            raise Fault(STORE_DEGRADED(message, store_hint(error))) from error

    @router.get("/captures")
    async def listing(
        request: Request,
        model: str = "",
        id: str = "",
        limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 100,
    ) -> Response:
        with reading(request):
            found = await captures.summaries(model, limit, id)
        return json_response({"schema": SCHEMA, "mode": mode, "captures": found})

    @router.get("/captures/{span_id}")
    async def capture(span_id: str, request: Request) -> Response:
        with reading(request):
            data = await captures.read(span_id)
        if data is None:
            raise Fault(not_captured(span_id, mode))
        return Response(data, media_type="application/vnd.msgpack")

    @router.get("/ports")
    async def ports() -> Response:
        """List the ports, since `replay` sends a stream over gRPC and cannot guess its port."""
        return json_response({"schema": SCHEMA, "ports": state.ports})

    return router

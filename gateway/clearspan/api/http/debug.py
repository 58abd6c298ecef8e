"""The read-only debug API, which the CLI is a client of."""

import secrets
from collections.abc import Callable
from functools import partial
from time import monotonic_ns
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

from fastapi import APIRouter, Query, Request, Response

from clearspan_engines.contract.catalogue.requests import TOKEN_REQUIRED
from clearspan_engines.contract.catalogue.workers import STORE_DEGRADED
from clearspan_engines.contract.findings import Fault

from ...diagnosis.surroundings import surroundings_document
from ...tracing import documents
from ...tracing.blocks import Store, StoreError
from ...tracing.queries import Match, TraceFilter, find, search, unknown_id
from ...tracing.records import Kind, Outcome, Record
from ..access import is_loopback
from ..gateway import Gateway
from .routes import json_response
from .running import running_document

T = TypeVar("T")
Nanoseconds = Annotated[int, Query(ge=0, lt=2**63)]
Limit = Annotated[int, Query(ge=1, le=10_000)]
_FORWARDING_HEADERS = (
    "forwarded",
    "via",
    "x-real-ip",
    "x-envoy-",
    "x-forwarded-",
    "cf-connecting-",
)


def may_see_private(gateway: Gateway, request: Request) -> bool:
    """True with the token, and False for a direct local caller without it. Others are refused."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    expected = gateway.debug_token.encode()
    if scheme.lower() == "bearer" and secrets.compare_digest(
        token.strip().encode("latin-1"), expected
    ):
        return True
    if _is_direct_and_local(request):
        return False
    raise Fault(
        TOKEN_REQUIRED(
            "the debug token is wrong" if token else "the debug API needs its token",
            "send `Authorization: Bearer TOKEN`; the CLI takes --token or CLEARSPAN_DEBUG_TOKEN",
        )
    )


def _is_direct_and_local(request: Request) -> bool:
    # A proxy on this machine makes every caller local, and a web page can point its own name at
    # 127.0.0.1. The first leaves a forwarding header, and the second its name in Host.
    if any(name.startswith(_FORWARDING_HEADERS) for name in request.headers):
        return False
    try:
        host = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return False
    peer = request.client.host if request.client else ""
    return is_loopback(peer) and is_loopback(host)


async def read_store(gateway: Gateway, query: Callable[[Store], T]) -> T:
    try:
        return await gateway.archive.read(query)
    except StoreError as error:
        message = f"the trace store cannot be read: {error}"
        raise Fault(STORE_DEGRADED(message, "check the disk under --state-dir")) from error


def running_records(gateway: Gateway) -> list[Record]:
    for model in gateway.repository.models():
        model.refresh()
    return list(gateway.recorder.running.values())


async def find_request(gateway: Gateway, id: str, start_ns: int = 0) -> Match:
    running = running_records(gateway)
    match = await read_store(gateway, lambda store: find(store, id, running, start_ns))
    if match is None:
        raise Fault(unknown_id(id))
    return match


def debug_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(prefix="/debug")

    @router.get("/findings")
    async def findings(request: Request) -> Response:
        private = may_see_private(gateway, request)
        entries = gateway.recorder.tally.newest_first()
        return json_response(documents.tally_document(entries, private=private))

    @router.get("/traces")
    async def traces(
        request: Request,
        model: str = "",
        status: Outcome | None = None,
        code: str = "",
        kind: Kind | None = None,
        min_duration_ns: Nanoseconds = 0,
        since_ns: Nanoseconds = 0,
        until_ns: Nanoseconds = 2**63 - 1,
        limit: Limit = 20,
    ) -> Response:
        may_see_private(gateway, request)
        wanted = TraceFilter(model, status, code, kind, min_duration_ns, since_ns, until_ns, limit)
        stored = await read_store(gateway, lambda store: search(store, wanted))
        now_ns = monotonic_ns()
        running = [r for r in reversed(running_records(gateway)) if wanted.admits(r, now_ns)]
        return json_response(documents.list_document([*running, *stored][:limit], now_ns))

    @router.get("/traces/{id:path}")
    async def trace(id: str, request: Request) -> Response:
        private = may_see_private(gateway, request)
        match = await find_request(gateway, id)
        return json_response(
            documents.trace_document(match, private=private, now_ns=monotonic_ns())
        )

    @router.get("/surroundings/{id:path}")
    async def surroundings(id: str, request: Request, start_ns: Nanoseconds = 0) -> Response:
        may_see_private(gateway, request)
        match, running = await find_request(gateway, id, start_ns), running_records(gateway)
        return json_response(
            await read_store(gateway, lambda store: surroundings_document(store, match, running))
        )

    @router.get("/running")
    async def running(request: Request, limit: Limit = 20) -> Response:
        may_see_private(gateway, request)
        models = list(gateway.repository.models())
        records = partial(running_records, gateway)
        return json_response(await running_document(models, records, limit))

    return router

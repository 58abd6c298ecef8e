"""The read-only debug API, which the CLI is a client of."""

from functools import partial
from time import monotonic_ns
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from clearspan_engines.findings.finding import Fault

from ...analysis import documents
from ...analysis.baseline import baseline_document
from ...storage.queries import Match, TraceFilter, find, search, search_incomplete, unknown_id
from ...tracing.records import Kind, Outcome, Record
from ..gateway import Gateway
from ..kserve_http.routes import json_response
from .access import guarded_router, has_token
from .running import running_document

Nanoseconds = Annotated[int, Query(ge=0, lt=2**63)]
Limit = Annotated[int, Query(ge=1, le=10_000)]


def _running_records(gateway: Gateway) -> list[Record]:
    for model in gateway.repository.models():
        model.refresh()
    return list(gateway.recorder.running.values())


async def _find_request(gateway: Gateway, id: str, start_ns: int = 0) -> Match:
    running = _running_records(gateway)
    match, gaps = await gateway.archive.read(
        lambda stores: (find(stores, id, running, start_ns), stores.gaps)
    )
    if match is None:
        raise Fault(search_incomplete(id, gaps) if gaps else unknown_id(id))
    return match


def debug_routes(gateway: Gateway) -> APIRouter:
    router = guarded_router(gateway)

    @router.get("/findings")
    async def findings(request: Request) -> Response:
        private = has_token(gateway, request)
        entries = gateway.recorder.finding_counts.newest_first()
        return json_response(documents.finding_counts_document(entries, private=private))

    @router.get("/traces")
    async def traces(
        model: str = "",
        status: Outcome | None = None,
        code: str = "",
        kind: Kind | None = None,
        min_duration_ns: Nanoseconds = 0,
        since_ns: Nanoseconds = 0,
        until_ns: Nanoseconds = 2**63 - 1,
        limit: Limit = 20,
    ) -> Response:
        wanted = TraceFilter(model, status, code, kind, min_duration_ns, since_ns, until_ns, limit)
        stored, gaps = await gateway.archive.read(
            lambda stores: (search(stores, wanted), stores.gaps)
        )
        now_ns = monotonic_ns()
        running = [r for r in reversed(_running_records(gateway)) if wanted.admits(r, now_ns)]
        document = documents.list_document([*running, *stored][:limit], now_ns)
        return json_response(document | {"incomplete": gaps} if gaps else document)

    @router.get("/traces/{id:path}")
    async def trace(id: str, request: Request) -> Response:
        private = has_token(gateway, request)
        match = await _find_request(gateway, id)
        return json_response(
            documents.trace_document(match, private=private, now_ns=monotonic_ns())
        )

    @router.get("/surroundings/{id:path}")
    async def surroundings(id: str, start_ns: Nanoseconds = 0) -> Response:
        match, running = await _find_request(gateway, id, start_ns), _running_records(gateway)
        return json_response(
            await gateway.archive.read(lambda stores: baseline_document(stores, match, running))
        )

    @router.get("/running")
    async def running(limit: Limit = 20) -> Response:
        models = list(gateway.repository.models())
        records = partial(_running_records, gateway)
        return json_response(await running_document(models, records, limit))

    return router

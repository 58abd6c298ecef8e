"""The debug API's routes for traces, findings, baselines, models and running requests."""

import asyncio
from time import monotonic_ns
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from clearspan_engines.findings.finding import Fault

from ...analysis import documents
from ...analysis.baseline import baseline_document
from ...repository.registry import Registry
from ...storage.listing import list_requests
from ...storage.queries import Match, TraceFilter, find, search_incomplete, unknown_id
from ...storage.trace_store import TraceStore
from ...tracing.recorder import Recorder
from ...tracing.records import Kind, Outcome
from ...tracing.schema import Document
from ..json_response import json_response
from .access import DebugAccess, guarded_router, has_token
from .fleet import Fleet, FleetSurvey, Reply
from .fleet_documents import merged_findings, merged_running
from .inventory import inventory_document
from .running import running_document, running_records

Nanoseconds = Annotated[int, Query(ge=0, lt=2**63)]
Limit = Annotated[int, Query(ge=1, le=10_000)]


def debug_routes(
    access: DebugAccess,
    registry: Registry,
    recorder: Recorder,
    store: TraceStore,
    fleet: Fleet | None,
) -> APIRouter:
    router = guarded_router(access)
    own_id = fleet.id if fleet else ""

    async def find_request(id: str, start_ns: int = 0) -> Match:
        running = running_records(registry, recorder)
        match, gaps = await store.read(
            lambda stores: (find(stores, id, running, start_ns), stores.gaps)
        )
        if match is None:
            raise Fault(search_incomplete(id, gaps) if gaps else unknown_id(id))
        return match

    @router.get("/findings")
    async def findings(request: Request, local: bool = False, bursts: bool = False) -> Response:
        private = has_token(access, request)
        others, gaps = await fleet.findings() if fleet and not local else FleetSurvey([], [])
        own = Reply(own_id, recorder.server, recorder.finding_counts.snapshot())
        document = await asyncio.to_thread(
            merged_findings, [own, *others], private=private, with_bursts=bursts
        )
        return _response(document, gaps)

    @router.get("/traces")
    async def traces(
        model: str = "",
        status: Outcome | None = None,
        code: str = "",
        client: str = "",
        kind: Kind | None = None,
        min_duration_ns: Nanoseconds = 0,
        since_ns: Nanoseconds = 0,
        until_ns: Nanoseconds = 2**63 - 1,
        limit: Limit = 20,
    ) -> Response:
        wanted = TraceFilter(
            model, status, code, kind, min_duration_ns, since_ns, until_ns, limit, client
        )
        now_ns = monotonic_ns()
        running = [r for r in running_records(registry, recorder) if wanted.admits(r, now_ns)]
        listed, gaps = await store.read(
            lambda stores: (list_requests(stores, wanted, running[::-1]), stores.gaps)
        )
        document = documents.list_document(listed, monotonic_ns())
        return _response(document | {"shared": True} if fleet else document, gaps)

    @router.get("/traces/{id:path}")
    async def trace(id: str, request: Request) -> Response:
        private = has_token(access, request)
        match = await find_request(id)
        document = documents.trace_document(match, private=private, now_ns=monotonic_ns())
        return json_response(document)

    @router.get("/surroundings/{id:path}")
    async def surroundings(id: str, start_ns: Nanoseconds = 0) -> Response:
        match = await find_request(id, start_ns)
        running = running_records(registry, recorder)
        document = await store.read(lambda stores: baseline_document(stores, match, running))
        return json_response(document)

    @router.get("/models")
    async def models(request: Request, model: str = "") -> Response:
        private = has_token(access, request)
        document = inventory_document(registry, model, recorder.recordable, private=private)
        return json_response(document | {"server": recorder.server})

    @router.get("/running")
    async def running(limit: Limit = 20, local: bool = False) -> Response:
        others, gaps = await fleet.running(limit) if fleet and not local else FleetSurvey([], [])
        own = Reply(own_id, recorder.server, await running_document(registry, recorder, limit))
        return _response(merged_running([own, *others], limit), gaps)

    return router


def _response(document: Document, gaps: list[str]) -> Response:
    return json_response(document | {"incomplete": gaps} if gaps else document)

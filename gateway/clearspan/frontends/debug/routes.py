"""The debug API's routes for traces, findings, baselines and running requests."""

from time import monotonic_ns
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from clearspan_engines.findings.finding import Fault

from ...analysis import documents
from ...analysis.baseline import baseline_document
from ...repository.registry import Registry
from ...storage.queries import Match, TraceFilter, find, search, search_incomplete, unknown_id
from ...storage.trace_store import TraceStore
from ...tracing.recorder import Recorder
from ...tracing.records import Kind, Outcome, Record
from ..kserve_http.routes import json_response
from .access import DebugAccess, guarded_router, has_token
from .running import running_document

Nanoseconds = Annotated[int, Query(ge=0, lt=2**63)]
Limit = Annotated[int, Query(ge=1, le=10_000)]


def debug_routes(
    access: DebugAccess, registry: Registry, recorder: Recorder, store: TraceStore
) -> APIRouter:
    router = guarded_router(access)

    def running_records() -> list[Record]:
        for model in registry.models():
            model.refresh()
        return list(recorder.running.values())

    async def find_request(id: str, start_ns: int = 0) -> Match:
        running = running_records()
        match, gaps = await store.read(
            lambda stores: (find(stores, id, running, start_ns), stores.gaps)
        )
        if match is None:
            raise Fault(search_incomplete(id, gaps) if gaps else unknown_id(id))
        return match

    @router.get("/findings")
    async def findings(request: Request) -> Response:
        private = has_token(access, request)
        entries = recorder.finding_counts.newest_first()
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
        stored, gaps = await store.read(lambda stores: (search(stores, wanted), stores.gaps))
        now_ns = monotonic_ns()
        running = [r for r in reversed(running_records()) if wanted.admits(r, now_ns)]
        document = documents.list_document([*running, *stored][:limit], now_ns)
        return json_response(document | {"incomplete": gaps} if gaps else document)

    @router.get("/traces/{id:path}")
    async def trace(id: str, request: Request) -> Response:
        private = has_token(access, request)
        match = await find_request(id)
        document = documents.trace_document(match, private=private, now_ns=monotonic_ns())
        return json_response(document)

    @router.get("/surroundings/{id:path}")
    async def surroundings(id: str, start_ns: Nanoseconds = 0) -> Response:
        match, running = await find_request(id, start_ns), running_records()
        document = await store.read(lambda stores: baseline_document(stores, match, running))
        return json_response(document)

    @router.get("/running")
    async def running(limit: Limit = 20) -> Response:
        models = list(registry.models())
        return json_response(await running_document(models, running_records, limit))

    return router

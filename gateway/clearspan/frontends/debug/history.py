"""The debug API's routes for statistics and diagnoses, which are read from the history.

Each answer is made in a helper process, which reads the stores itself. On a thread it would hold
the GIL for long enough to delay inference.
"""

from functools import partial
from time import monotonic_ns
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from ...analysis.service.causes.stalls import stalls_among
from ...analysis.service.diagnosis import diagnosis_document
from ...analysis.service.stats import check_field, stats_document
from ...analysis.service.window import window_of
from ...storage.trace_store import TraceStore
from ...tracing.recorder import Recorder
from ..kserve_http.routes import json_response
from ..offload import Offloader
from .access import DebugAccess, guarded_router, has_token

Nanoseconds = Annotated[int | None, Query(ge=0, lt=2**63)]
_OFFLOAD_KEY = "history"


def history_routes(
    access: DebugAccess, recorder: Recorder, store: TraceStore, offloader: Offloader
) -> APIRouter:
    router = guarded_router(access)

    @router.get("/stats")
    async def stats(
        request: Request,
        model: str = "",
        by: str = "model",
        since_ns: Nanoseconds = None,
        until_ns: Nanoseconds = None,
    ) -> Response:
        check_field(by)
        window, private = window_of(since_ns, until_ns), has_token(access, request)
        history = await store.history_source()
        work = partial(stats_document, history, model, by, window, private=private)
        return json_response(await offloader.run_in_helper(_OFFLOAD_KEY, work))

    @router.get("/diagnosis")
    async def diagnosis(
        request: Request,
        model: Annotated[str, Query(min_length=1)],
        since_ns: Nanoseconds = None,
        until_ns: Nanoseconds = None,
    ) -> Response:
        window, private = window_of(since_ns, until_ns), has_token(access, request)
        history = await store.history_source()
        stalls = [] if until_ns else stalls_among(recorder.running.values(), model, monotonic_ns())
        work = partial(diagnosis_document, history, model, window, stalls, private=private)
        return json_response(await offloader.run_in_helper(_OFFLOAD_KEY, work))

    return router

"""The debug API's routes for statistics, heat maps and diagnoses, which are read from the history.

Each answer is made in a helper process, which reads the stores itself. On a thread it would hold
the GIL for long enough to delay inference.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from time import monotonic_ns, time_ns
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from clearspan_engines.findings.finding import Fault

from ...analysis.service.causes.failed_loads import FailedLoad
from ...analysis.service.causes.outages import Outage, outage_causes
from ...analysis.service.causes.stalls import stall_causes, stalls_among
from ...analysis.service.diagnosis import diagnosis_document
from ...analysis.service.heat_map import heat_map_document
from ...analysis.service.selection import Region, selection_document
from ...analysis.service.stats import check_field, overview_document, stats_document
from ...analysis.service.window import window_of
from ...models.local import LocalModel
from ...repository.registry import Registry
from ...storage.trace_store import TraceStore
from ...tracing.recorder import Recorder
from ...tracing.schema import Document
from ..json_response import json_response
from ..offload import Offloader
from .access import DebugAccess, guarded_router, has_token

Nanoseconds = Annotated[int | None, Query(ge=0, lt=2**63)]
ModelName = Annotated[str, Query(min_length=1)]


def history_routes(
    access: DebugAccess,
    registry: Registry,
    recorder: Recorder,
    store: TraceStore,
    offloader: Offloader,
) -> APIRouter:
    router = guarded_router(access)

    async def answer(
        build: Callable[..., Document], *arguments: object, **options: bool
    ) -> Response:
        work = partial(build, await store.history_source(), *arguments, **options)
        # A diagnosis may take a second, so the quicker answers have a queue of their own.
        queue = ("history", build is diagnosis_document)
        return json_response(await offloader.run_in_helper(queue, work))

    @router.get("/overview")
    async def overview(since_ns: Nanoseconds = None, until_ns: Nanoseconds = None) -> Response:
        return await answer(overview_document, window_of(since_ns, until_ns), is_live=True)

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
        return await answer(stats_document, model, by, window, private=private)

    @router.get("/diagnosis")
    async def diagnosis(
        request: Request,
        model: ModelName,
        since_ns: Nanoseconds = None,
        until_ns: Nanoseconds = None,
    ) -> Response:
        window, private = window_of(since_ns, until_ns), has_token(access, request)
        stalls = stalls_among(recorder.running.values(), model, monotonic_ns())
        now = [] if until_ns else [*outage_causes(_outages(registry, model)), *stall_causes(stalls)]
        findings = recorder.finding_counts.snapshot()
        warnings = [entry for entry in findings if entry.finding.severity == "warning"]
        loads = [] if until_ns else list(_failed_loads(registry, model))
        return await answer(
            diagnosis_document, model, window, now, warnings, loads, private=private
        )

    @router.get("/heatmap")
    async def heat_map(
        request: Request,
        model: ModelName,
        since_ns: Nanoseconds = None,
        until_ns: Nanoseconds = None,
    ) -> Response:
        window, private = window_of(since_ns, until_ns), has_token(access, request)
        return await answer(heat_map_document, model, window, private=private, is_live=True)

    @router.get("/selection")
    async def selection(
        model: ModelName,
        since_ns: Nanoseconds = None,
        until_ns: Nanoseconds = None,
        from_ns: Nanoseconds = None,
        to_ns: Nanoseconds = None,
        min_duration_ns: Nanoseconds = None,
        max_duration_ns: Nanoseconds = None,
        failed: bool = False,
    ) -> Response:
        region = Region(from_ns, to_ns, min_duration_ns, max_duration_ns, failed)
        return await answer(selection_document, model, window_of(since_ns, until_ns), region)

    return router


def _failed_loads(registry: Registry, model: str) -> Iterator[FailedLoad]:
    """Yield the latest load of the model, and of each of its steps, if it failed."""
    own = registry.entries.get(model)
    steps = [part.name for version in own.versions() for part in version.parts()] if own else []
    for name in dict.fromkeys([model, *steps]):
        entry = registry.entries.get(name)
        # An ensemble whose step was unloaded on purpose has not failed.
        if entry and entry.failure and not entry.waits_for_step():
            yield FailedLoad(name, entry.failure.code, [each.version for each in entry.versions()])


def _outages(registry: Registry, model: str) -> Iterator[Outage]:
    """Yield the model, or those of its steps, that have no worker."""
    with suppress(Fault):  # The history also has models that are not loaded here.
        for part in dict.fromkeys(registry.find(model, "").parts()):
            if isinstance(part, LocalModel) and not part.is_up() and part.pool.last_loss:
                lost_ns, cause = part.pool.last_loss
                age_ns = monotonic_ns() - lost_ns
                yield Outage(part.name, time_ns() - age_ns, age_ns, part.pool.failure or cause)

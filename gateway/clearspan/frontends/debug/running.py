"""What the server is doing now, down to the line that each model is on."""

import asyncio
from time import monotonic_ns
from typing import NamedTuple

from clearspan_engines.findings.catalogue.workers import STALL
from clearspan_engines.protocol import queries

from ...analysis.documents import summary_document
from ...models.local import LocalModel
from ...models.model import Model
from ...repository.registry import Registry
from ...tracing.cold_starts import cold_starts, wait_end_ns
from ...tracing.recorder import Recorder
from ...tracing.records import Record, Step
from ...tracing.schema import SCHEMA, Document
from ...workers.worker import Worker

# A model that holds the GIL keeps its worker from answering.
_ANSWER_SECS = 0.5
_MAX_STEPS = 8


class _CallLocation(NamedTuple):
    """The `file:line` that a call is on, and whether backpressure has paused it."""

    where: str
    paused: bool


def running_records(registry: Registry, recorder: Recorder) -> list[Record]:
    """List this server's running requests, oldest first, with their steps brought up to date."""
    for model in registry.models():
        model.refresh()
    return list(recorder.running.values())


async def running_document(registry: Registry, recorder: Recorder, limit: int) -> Document:
    """Describe this server's models, and its oldest `limit` requests."""
    models = list(registry.models())
    workers = [w for model in models if isinstance(model, LocalModel) for w in model.pool.live()]
    locations: dict[int, _CallLocation] = {}
    for found in await asyncio.gather(*map(_locate_calls, workers)):
        locations |= found
    # The records are read last, since the workers took time to answer.
    records = running_records(registry, recorder)
    now_ns = monotonic_ns()
    return {
        "schema": SCHEMA,
        "clock_ns": now_ns,
        "requests": [_request(record, locations, now_ns) for record in records[:limit]],
        "more_requests": max(0, len(records) - limit),
        "models": [_model(model) for model in models],
    }


async def _locate_calls(worker: Worker) -> dict[int, _CallLocation]:
    """Ask a worker what its calls are doing. The result is keyed by the number of each step."""
    running = worker.instance.running()
    if not running:
        return {}
    lines = (await worker.ask(queries.LocateCalls(), _ANSWER_SECS)).value or {}
    return {
        sent.call.step.number: _CallLocation(
            lines.get(sent.id, ""), bool(sent.call.paused_since_ns)
        )
        for sent in running
    }


def _request(record: Record, locations: dict[int, _CallLocation], now_ns: int) -> Document:
    active = [
        step for step in record.walk() if not step.end_ns and (step.queued or not _is_calling(step))
    ]
    # A stall's finding has the line even when the worker cannot be asked, as during a load.
    stalls = {
        finding.context.get("model"): finding.context.get("where", "")
        for finding in record.findings or ()
        if finding.code == STALL.name
    }
    unknown = _CallLocation("", False)
    return summary_document(record, now_ns) | {
        "where": stalls.get(record.model) or None,
        "cold_start": any(not wait_end_ns(wait, record) for wait in cold_starts(record)),
        "steps": [
            _step(step, locations.get(step.number, unknown), stalls.get(step.model, ""), now_ns)
            for step in active[:_MAX_STEPS]
        ],
        "more_steps": max(0, len(active) - _MAX_STEPS),
    }


def _step(step: Step, location: _CallLocation, stalled_at: str, now_ns: int) -> Document:
    waiting = step.queued and not step.begun_ns
    state = "queued" if waiting else "calling" if _is_calling(step) else "executing"
    states = {
        event.attributes["id"]: event.attributes["state"]
        for event in step.events or ()
        if event.name == "future"
    }
    last_response_ns = step.responses[-1].at_ns if step.responses else step.start_ns
    return {
        "model": step.model,
        "version": step.version,
        "instance": step.instance or None,
        "state": "paused" if location.paused else state,
        "age_ns": now_ns - step.start_ns,
        "responses": step.response_count,
        "silent_ns": now_ns - last_response_ns,
        "open_futures": sum(state in ("created", "running") for state in states.values()),
        "where": None if waiting else location.where or stalled_at or None,
    }


def _is_calling(step: Step) -> bool:
    return any(not child.end_ns for child in step.children or ())


def _model(model: Model) -> Document:
    statistics = model.statistics.flushed()
    return {
        "model": model.name,
        "version": model.version,
        "running": model.open_calls,
        "queued": model.pending_count(),
        "successes": statistics.successes,
        "failures": statistics.failures.total(),
        "success_ns": statistics.success_ns,
        "queue_ns": statistics.queue_ns,
    }

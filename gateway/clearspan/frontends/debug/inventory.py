"""Describes the models of this server's repositories: their states, workers and configs."""

from collections.abc import Callable, Iterator

from clearspan_engines.findings.finding import Finding

from ...analysis.documents import finding_document
from ...models.local import LocalModel
from ...repository.changes import config_text
from ...repository.registry import ModelEntry, Registry
from ...tracing.schema import SCHEMA, Document
from ...workers.worker import Worker


def inventory_document(
    registry: Registry, name: str, redact: Callable[[Finding], Finding], *, private: bool
) -> Document:
    """Build /debug/models. If a model is named, it alone is listed, and with its config."""
    models = []
    for entry in registry.entries.values():
        if name not in ("", entry.name):
            continue
        failure = entry.failure and finding_document(redact(entry.failure), private=private)
        local = [model for model in entry.versions() if isinstance(model, LocalModel)]
        document = {
            "model": entry.name,
            "state": _state(entry),
            "engine": (entry.source and entry.source.engine) or None,
            "versions": [{"version": m.version, "hash": m.digest} for m in entry.versions()],
            "failure": failure,
            "restarts": sum(model.pool.restarts for model in local),
            "workers": [worker for model in local for worker in _workers(model)],
        }
        if name and private and entry.source:
            document["config"] = config_text(entry.source)
        models.append(document)
    return {"schema": SCHEMA, "models": sorted(models, key=lambda model: model["model"])}


def _state(entry: ModelEntry) -> str:
    if entry.models:
        return "ready" if all(model.is_up() for model in entry.versions()) else "down"
    if entry.loading:
        return "loading"
    return "failed" if entry.failure and not entry.waits_for_step() else "unloaded"


def _workers(model: LocalModel) -> Iterator[Document]:
    for worker in model.pool.workers:
        yield {
            "version": model.version,
            "state": _worker_state(worker),
            "instance": worker and worker.load.instance,
            "device": worker and _device(worker),
            "pid": worker and worker.process.pid,
            "thread_id": worker and worker.thread_id,
            "running": len(worker.instance.running()) if worker else 0,
        }


def _worker_state(worker: Worker | None) -> str:
    if worker is None:
        return "restarting"
    if not worker.instance.running():
        return "idle"
    return "stalled" if worker.instance.is_stalled else "busy"


def _device(worker: Worker) -> str:
    load = worker.load
    return f"GPU {load.device_id}" if load.device_kind == "GPU" else load.device_kind

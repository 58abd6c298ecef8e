"""Describes a stopped server's models, from the loads that its history has."""

from collections.abc import Sequence

from ..tracing.changes import Change
from ..tracing.schema import SCHEMA, Document


def recorded_models_document(changes: Sequence[Change], name: str) -> Document:
    """Build /debug/models from changes, which come oldest first. They name no worker or engine."""
    loads = {change.model: change for change in changes if change.kind == "load"}
    digests = {(c.model, c.version): c.digest for c in changes if c.kind == "load"}
    models = []
    for model in sorted({change.model for change in changes} - {""}):
        if name not in ("", model):
            continue
        load = loads.get(model)
        versions = load.serving if load else ()
        document: Document = {
            "model": model,
            "state": "stopped" if load else "failed",
            "engine": None,
            "versions": [{"version": v, "hash": digests.get((model, v), "")} for v in versions],
            "failure": None,
            "restarts": 0,
            "workers": [],
        }
        models.append(document | {"config": load.config} if name and load else document)
    return {"schema": SCHEMA, "models": models, "server": ""}

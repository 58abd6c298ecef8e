"""Reports a model whose latest load failed.

This is no finder, since only a running server can tell that the failure still stands: a load that
puts back the files that are being served leaves nothing in the history.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .... import wording
from ....tracing.changes import Change
from ....tracing.schema import Document


class FailedLoad(NamedTuple):
    """A model's latest load, and the versions from an earlier one that go on `serving`."""

    model: str
    code: str
    serving: list[str]


def failed_load_cause(load: FailedLoad, changes: Sequence[Change]) -> Document:
    """Describe a failed load, in the form that `Cause.document` gives."""
    wanted = ("load_failed", load.model, load.code)
    change = next((c for c in changes[::-1] if (c.kind, c.model, c.detail) == wanted), None)
    state = "it takes no requests"
    if load.serving:
        state = f"what it had loaded before still serves: version {', '.join(load.serving)}"
    command = f"why {wording.short_id(change.span_id)}" if change else "findings"
    return {
        "kind": "load_failed",
        "model": load.model,
        "message": f"the latest load of `{load.model}` failed with `{load.code}`",
        "hint": f"`clearspan {command}` says why; fix that, and load it again",
        "size_ns": 0,
        "share": 0.0 if load.serving else 1.0,
        "since_ns": change.wall_ns if change else None,
        "evidence": [state],
        "context": {"code": load.code, "serving": load.serving},
        "example_ids": [],
    }

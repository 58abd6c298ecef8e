"""Chooses the warnings to show beside a diagnosis, whose causes are only of slowness and errors."""

from collections.abc import Container, Iterable, Sequence

from ...tracing.changes import Change
from ...tracing.finding_counts import FindingCount
from ...tracing.schema import Document
from ..documents import finding_counts_document
from .window import Window

_MAX_WARNINGS = 8


def standing_warnings(
    entries: Iterable[FindingCount],
    models: Container[str],
    changes: Sequence[Change],
    window: Window,
) -> list[Document]:
    """Describe these models' warnings since their latest loads, the most recent first."""
    latest_loads = {change.model: change for change in changes if change.kind == "load"}

    def stands(entry: FindingCount) -> bool:
        model = str(entry.finding.context.get("model"))
        if entry.finding.severity != "warning" or model not in models:
            return False
        load = latest_loads.get(model)
        # A warning about the model's files is given once, at its load, and holds until the next.
        if load is not None and entry.span_id == load.span_id:
            return True
        since_ns = max(window.since_ns, load.wall_ns if load else 0)
        return entry.last_wall_ns >= since_ns and entry.first_wall_ns <= window.until_ns

    chosen = list(filter(stands, entries))[:_MAX_WARNINGS]
    documents: list[Document] = finding_counts_document(chosen, private=False)["findings"]
    return documents

"""The sentences in which `why` explains a cold start."""

from collections.abc import Iterator

from ...tracing.cold_starts import ADVICE
from ...tracing.schema import Document

_REASONS = {
    "not_loaded": "was not loaded",
    "idle": "had been unloaded, because it was idle",
    "evicted": "had been evicted, to make room for another model",
}


def cold_start_notes(verdict: Document) -> Iterator[str]:
    if cold_start := verdict["cold_start"]:
        yield f"this was a cold start: `{cold_start['model']}` {_REASONS[cold_start['reason']]}"
        if id := cold_start["load_span_id"]:
            yield f"the load has its own trace: clearspan trace {id}"


def cold_start_advice(verdict: Document) -> str:
    return ADVICE[verdict["cold_start"]["reason"]].format(**verdict["cold_start"])

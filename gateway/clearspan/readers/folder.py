"""Answers the debug API's questions from a state folder, with no server."""

import shlex
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from clearspan_engines.findings.finding import Fault

from ..analysis import documents
from ..analysis.baseline import baseline_document
from ..analysis.service.diagnosis import diagnosis_document
from ..analysis.service.heat_map import heat_map_document
from ..analysis.service.selection import Region, selection_document
from ..analysis.service.stats import overview_document, stats_document
from ..analysis.service.window import window_of
from ..storage.blocks import StoreError
from ..storage.history.source import HistorySource
from ..storage.history.sqlite_history import SqliteHistory
from ..storage.listing import list_requests
from ..storage.queries import Match, TraceFilter, find, search, unknown_id
from ..storage.sqlite_store import SqliteStore
from ..tracing.finding_counts import FindingCount, FindingCounts
from ..tracing.records import Outcome
from ..tracing.schema import Document
from .base import NEEDS_SERVER, Reader, ReadError, refusal
from .recorded_models import recorded_models_document

_MAX_COUNTED = 5000  # Findings are counted over this many requests of each outcome.
_FILTER_FIELDS = {"status": "outcome", "since_ns": "since_wall_ns", "until_ns": "until_wall_ns"}


class FolderReader(Reader):
    """Reads a state folder's trace store, and builds the documents that a server would."""

    def __init__(self, state_dir: Path) -> None:
        self.flags = f" --state-dir {shlex.quote(str(state_dir))}"
        self.place = str(state_dir)
        self._state_dir = state_dir
        self._history = HistorySource(state_dir)
        self._found: dict[str, Match] = {}

    def get(self, path: str, **query: Any) -> Document:
        try:
            return self._answer(path, query)
        except (StoreError, OSError) as error:
            raise self._unreadable(error) from None
        except Fault as fault:
            raise refusal(fault.finding.message, fault.finding.hint, fault.finding.code) from None

    @cached_property
    def _store(self) -> SqliteStore:
        return SqliteStore.open_to_read(self._state_dir)

    def _answer(self, path: str, query: dict[str, Any]) -> Document:
        match path.split("/", 1):
            case ["traces"]:
                wanted = {_FILTER_FIELDS.get(key, key): v for key, v in query.items() if v}
                return documents.list_document(list_requests(self._store, TraceFilter(**wanted)))
            case ["traces", id]:
                return documents.trace_document(self._find(id), private=True)
            case ["surroundings", id]:
                return baseline_document(self._store, self._find(id), history=self._history)
            case ["stats" | "overview" | "diagnosis" | "heatmap" | "selection" | "models" as name]:
                return self._from_history(name, query)
            case ["findings"]:
                return self._findings(with_bursts=bool(query.get("bursts")))
        raise ReadError(
            "Only a running server can answer that. Give its address with --url.", NEEDS_SERVER
        )

    def _from_history(self, name: str, query: dict[str, Any]) -> Document:
        if not SqliteHistory(self._state_dir, None).exists():
            SqliteStore.open_to_read(self._state_dir)  # This explains a folder with neither.
        history, model = self._history, query.get("model", "")
        window = window_of(query.get("since_ns"), query.get("until_ns"))
        match name:
            case "models":
                return recorded_models_document(history.changes(), model)
            case "overview":
                return overview_document(history, window, is_live=False)
            case "stats":
                return stats_document(history, model, query["by"], window, private=True)
            case "heatmap":
                return heat_map_document(history, model, window, private=True, is_live=False)
            case "selection":
                region = Region(**{name: query[name] for name in Region._fields if name in query})
                return selection_document(history, model, window, region)
        warnings = []
        with suppress(StoreError):  # The history is of use even if the traces are gone or damaged.
            warnings = self._count_findings("flagged")
        return diagnosis_document(history, model, window, (), warnings, private=True)

    def _find(self, id: str) -> Match:
        id = id.encode(errors="replace").decode()
        match = self._found.get(id) or find(self._store, id)
        if match is None:
            finding = unknown_id(id)
            raise refusal(finding.message, finding.hint, finding.code)
        self._found[match.record.span_id] = match
        return match

    def _findings(self, *, with_bursts: bool) -> Document:
        counts = self._count_findings("error", "flagged", "cancelled")
        document = documents.finding_counts_document(counts, private=True)
        if with_bursts:
            for finding, count in zip(document["findings"], counts, strict=True):
                finding["bursts"] = list(map(list, count.bursts))
        return document

    def _count_findings(self, *outcomes: Outcome) -> list[FindingCount]:
        """Count the findings in the stored records, since a server's own counts are in memory."""
        records = [
            record
            for outcome in outcomes
            for record in search(self._store, TraceFilter(outcome=outcome, limit=_MAX_COUNTED))
        ]
        counts = FindingCounts()
        for record in sorted(records, key=lambda record: record.end_wall_ns):
            for finding in record.findings or ():
                counts.add(finding, record, record.end_wall_ns)
        return counts.newest_first()

    def _unreadable(self, error: Exception) -> ReadError:
        return ReadError(
            f"The traces cannot be read: {error}. A server keeps them in its --state-dir, "
            "which is ./.clearspan unless it was given another."
        )

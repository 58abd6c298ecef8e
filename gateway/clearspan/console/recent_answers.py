"""Keeps the answers that are costly to make, so that an open page puts little load on a server."""

import threading
from time import monotonic
from typing import NamedTuple

from ..tracing.schema import Document
from .visit import RANGE_PARAMETERS, Visit

# An answer is reused for at least this long, and for so long that making all the answers of its
# kind again takes at most this share of the time.
_FRESH_SECS = {"overview": 2.0, "diagnosis": 5.0}
_MAX_DUTY = 0.15
# An answer that nobody has renewed for this long is not shown, even while its successor is made.
_FORGOTTEN_SECS = 60
_MAX_KEPT_RANGES = 16


class _KeptAnswer(NamedTuple):
    document: Document
    made_at: float
    took_secs: float


class RecentAnswers:
    """The latest answer of each route, for each time range and model."""

    def __init__(self) -> None:
        self._by_range: dict[tuple[str, ...], dict[str, _KeptAnswer]] = {}
        self._lock = threading.Lock()

    def get(self, visit: Visit, route: str, model: str = "") -> Document:
        """Return a fresh answer, and ask for one if there is none. Raises ReadError."""
        if self.overdue_secs(visit, route, model) < 0 and (
            known := self.known(visit, route, model)
        ):
            return known
        began = monotonic()
        document = visit.reader.get(route, model=model, **visit.range_query)
        self._answers(visit, route)[model] = _KeptAnswer(document, monotonic(), monotonic() - began)
        return document

    def known(self, visit: Visit, route: str, model: str) -> Document | None:
        """Return the latest answer, even if it is due to be made again."""
        kept = self._answers(visit, route).get(model)
        is_usable = self.overdue_secs(visit, route, model) < _FORGOTTEN_SECS
        return kept.document if kept and is_usable else None

    def overdue_secs(self, visit: Visit, route: str, model: str) -> float:
        """Say for how long an answer has been stale. That is negative while it is fresh."""
        answers = self._answers(visit, route).copy()
        if model not in answers:
            return float("inf")
        round_secs = sum(answer.took_secs for answer in answers.values())
        return (
            monotonic() - answers[model].made_at - max(_FRESH_SECS[route], round_secs / _MAX_DUTY)
        )

    def _answers(self, visit: Visit, route: str) -> dict[str, _KeptAnswer]:
        key = (route, *map(visit.text, RANGE_PARAMETERS))
        with self._lock:
            # The table is in order of last use, so the first range is the one to forget.
            answers = self._by_range[key] = self._by_range.pop(key, {})
            if len(self._by_range) > _MAX_KEPT_RANGES:
                del self._by_range[next(iter(self._by_range))]
        return answers

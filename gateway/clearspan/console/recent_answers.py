"""Keeps the answers that are costly to make, so that an open page puts little load on a server."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic
from typing import NamedTuple

from ..tracing.schema import Document
from .visit import RANGE_PARAMETERS, Visit

# Renewing all the answers of a time range takes at most this share of the time.
_MAX_DUTY = 0.15
# An answer that has been stale for this long is not shown, even while its successor is made.
_FORGOTTEN_SECS = 60
_MAX_KEPT_RANGES = 16


class _KeptAnswer(NamedTuple):
    document: Document
    made_at: float
    took_secs: float


class RecentAnswers:
    """The latest answers of one route of the debug API, for each time range and model.

    They are asked for one at a time, on a thread, so a page need not wait for a slow one.
    """

    def __init__(self, route: str, fresh_secs: float) -> None:
        self._route, self._fresh_secs = route, fresh_secs
        self._by_range: dict[tuple[str, ...], dict[str, _KeptAnswer]] = {}
        self._asked: dict[tuple[str, ...], Future[Document]] = {}
        self._thread = ThreadPoolExecutor(1, f"clearspan-{route}")
        self._lock = threading.Lock()

    def latest(self, visit: Visit, model: str = "") -> Future[Document]:
        """Give an answer that is seconds old at most. The result may be a ReadError."""
        kept = self._answers(visit).get(model)
        if kept and monotonic() - kept.made_at < self._round_secs({model: kept}):
            ready: Future[Document] = Future()
            ready.set_result(kept.document)
            return ready
        key = (model, *_range_of(visit))
        # A bad range is refused here, and not on the thread.
        query = visit.range_query
        with self._lock:
            self._asked = {key: asked for key, asked in self._asked.items() if not asked.done()}
            if key not in self._asked:
                self._asked[key] = self._thread.submit(self._ask, visit, model, query)
            return self._asked[key]

    def known(self, visit: Visit) -> dict[str, Document]:
        """Return each model's last answer, even if it is due to be renewed."""
        answers = self._answers(visit).copy()
        oldest = monotonic() - self._round_secs(answers) - _FORGOTTEN_SECS
        return {model: kept.document for model, kept in answers.items() if kept.made_at > oldest}

    def due(self, visit: Visit, models: list[str]) -> list[str]:
        """List those of the models that have no answer, and then those whose answers are stale."""
        answers = self._answers(visit).copy()
        oldest = monotonic() - self._round_secs(answers)
        stale = [model for model in models if model in answers and answers[model].made_at < oldest]
        stale.sort(key=lambda model: answers[model].made_at)
        return [model for model in models if model not in answers] + stale

    def _round_secs(self, answers: dict[str, _KeptAnswer]) -> float:
        return max(self._fresh_secs, sum(kept.took_secs for kept in answers.values()) / _MAX_DUTY)

    def _ask(self, visit: Visit, model: str, query: dict[str, int | None]) -> Document:
        began = monotonic()
        document = visit.reader.get(self._route, model=model, **query)
        self._answers(visit)[model] = _KeptAnswer(document, monotonic(), monotonic() - began)
        return document

    def _answers(self, visit: Visit) -> dict[str, _KeptAnswer]:
        key = _range_of(visit)
        with self._lock:
            # The table is in order of last use, so the first range is the one to forget.
            answers = self._by_range[key] = self._by_range.pop(key, {})
            if len(self._by_range) > _MAX_KEPT_RANGES:
                del self._by_range[next(iter(self._by_range))]
        return answers


def _range_of(visit: Visit) -> tuple[str, ...]:
    return tuple(map(visit.text, RANGE_PARAMETERS))

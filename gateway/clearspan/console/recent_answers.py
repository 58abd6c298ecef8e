"""Caches the debug API's costly answers, so that an open page puts little load on a server."""

import logging
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic
from typing import Any, NamedTuple

from ..readers.base import ReadError
from ..tracing.schema import Document
from .visit import RANGE_PARAMETERS, Visit

# Renewing all the answers of a time range takes at most this share of the time.
_MAX_DUTY = 0.15
# An answer that has been stale for this long is not shown, even while its successor is made.
_FORGOTTEN_SECS = 60
# A failure is kept for this long, so that the page that waited for it is told.
_RETRY_SECS = 3
_MAX_KEPT_RANGES = 16
_MAX_KEPT_SUBJECTS = 5000

_log = logging.getLogger(__name__)


class _KeptAnswer(NamedTuple):
    outcome: Document | ReadError
    made_at: float
    took_secs: float


class RecentAnswers:
    """The latest answers of one kind, for each time range and subject, such as a model.

    They are asked for one at a time, on a thread, so a page need not wait for a slow one.
    """

    def __init__(self, fresh_secs: float) -> None:
        self._fresh_secs = fresh_secs
        self._by_range: dict[tuple[str, ...], dict[str, _KeptAnswer]] = {}
        self._asked: dict[tuple[str, ...], Future[Document]] = {}
        self._thread = ThreadPoolExecutor(1, "clearspan-answers")
        self._lock = threading.Lock()

    def latest(self, visit: Visit, subject: str, route: str, **query: Any) -> Future[Document]:
        """Return the cached answer if it is fresh, or ask `route`. `result` may raise ReadError."""
        kept = self._answers(visit).get(subject)
        if kept and monotonic() - kept.made_at < self._life_secs(kept):
            ready: Future[Document] = Future()
            if isinstance(kept.outcome, ReadError):
                ready.set_exception(kept.outcome)
            else:
                ready.set_result(kept.outcome)
            return ready
        key = (subject, *_range_of(visit))
        with self._lock:
            self._asked = {key: asked for key, asked in self._asked.items() if not asked.done()}
            if key not in self._asked:
                self._asked[key] = self._thread.submit(self._ask, visit, subject, route, query)
            return self._asked[key]

    def of_model(self, visit: Visit, route: str, model: str = "") -> Future[Document]:
        """Give the latest answer about a model, or about all, over the visit's time range."""
        return self.latest(visit, model, route, model=model, **visit.range_query)

    def known(self, visit: Visit) -> dict[str, Document | ReadError]:
        """Return each model's last answer, even if it is due to be renewed."""
        answers = self._answers(visit).copy()
        oldest = monotonic() - self._round_secs(answers.values()) - _FORGOTTEN_SECS
        return {model: kept.outcome for model, kept in answers.items() if kept.made_at > oldest}

    def due(self, visit: Visit, models: list[str]) -> list[str]:
        """List those of the models that have no answer, and then those whose answers are stale."""
        answers = self._answers(visit).copy()
        oldest = monotonic() - self._round_secs(answers.values())
        stale = [model for model in models if model in answers and answers[model].made_at < oldest]
        stale.sort(key=lambda model: answers[model].made_at)
        return [model for model in models if model not in answers] + stale

    def _life_secs(self, kept: _KeptAnswer) -> float:
        return _RETRY_SECS if isinstance(kept.outcome, ReadError) else self._round_secs([kept])

    def _round_secs(self, answers: Iterable[_KeptAnswer]) -> float:
        """Return how long these answers stay fresh, which is longer if they were slow to make."""
        return max(self._fresh_secs, sum(kept.took_secs for kept in answers) / _MAX_DUTY)

    def _ask(self, visit: Visit, subject: str, route: str, query: dict[str, Any]) -> Document:
        began = monotonic()
        outcome: Document | ReadError
        try:
            outcome = visit.reader.get(route, **query)
        except ReadError as error:
            outcome = error
        except Exception as error:
            # The page may have stopped waiting, and would otherwise ask for ever.
            _log.exception("The answer to %s could not be made", route)
            outcome = ReadError(f"The console failed with {error!r}. Its log has the traceback.")
        answers = self._answers(visit)
        answers[subject] = _KeptAnswer(outcome, monotonic(), monotonic() - began)
        if len(answers) > _MAX_KEPT_SUBJECTS:
            del answers[next(iter(answers))]
        if isinstance(outcome, ReadError):
            raise outcome
        return outcome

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

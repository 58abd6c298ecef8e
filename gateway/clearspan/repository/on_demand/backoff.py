"""Decides when a model whose load has failed is worth another try."""

from dataclasses import dataclass

from ..fingerprint import Stamp

_PAUSE_SECS = 10.0
_MAX_PAUSE_SECS = 600.0


@dataclass(frozen=True)
class _LastFailure:
    at: float
    pause_secs: float
    stamps: list[Stamp]


class LoadBackoff:
    """Pauses after a failed load, until time passes or the `stamps` of its files change."""

    def __init__(self) -> None:
        self._failures: dict[str, _LastFailure] = {}

    def failed(self, name: str, stamps: list[Stamp], now: float, *, has_evicted: bool) -> None:
        """Begin a pause. It doubles if the failed load evicted other models in vain."""
        last, pause_secs = self._failures.get(name), _PAUSE_SECS
        if has_evicted and last is not None and last.stamps == stamps:
            pause_secs = min(2 * last.pause_secs, _MAX_PAUSE_SECS)
        self._failures[name] = _LastFailure(now, pause_secs, stamps)

    def succeeded(self, name: str) -> None:
        self._failures.pop(name, None)

    def secs_left(self, name: str, now: float, stamps: list[Stamp] | None = None) -> float:
        """Return the rest of a model's pause, which is 0 if `stamps` show changed files."""
        last = self._failures.get(name)
        if last is None or stamps not in (None, last.stamps):
            return 0
        return max(0, last.at + last.pause_secs - now)

"""Chooses the models to unload: those that are idle, and the least recently used to make room."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Resident:
    """A model that is loaded, or is about to be. An ensemble needs its `steps` to stay loaded."""

    name: str
    used_ns: int
    memory_bytes: int = 0
    is_in_use: bool = False
    steps: tuple[str, ...] = ()


def idle_models(residents: Sequence[Resident], used_before_ns: int) -> list[str]:
    """Name the models that were last used before that time, each ensemble before its steps."""
    return _choose(residents, lambda model, staying: model.used_ns < used_before_ns)


def models_to_evict(residents: Sequence[Resident], limit_bytes: int) -> list[str]:
    """Name the least recently used models, until the rest fit the limit or are all in use."""
    return _choose(residents, lambda model, staying: total_bytes(staying) > limit_bytes)


def bytes_in_use(residents: Sequence[Resident]) -> int:
    """Return the memory that no eviction could free."""
    evictable = set(_choose(residents, lambda model, staying: True))
    return total_bytes(model for model in residents if model.name not in evictable)


def total_bytes(residents: Iterable[Resident]) -> int:
    return sum(model.memory_bytes for model in residents)


def _choose(
    residents: Sequence[Resident], should_go: Callable[[Resident, list[Resident]], bool]
) -> list[str]:
    """Choose models to unload, least recently used first, until `should_go` refuses one.

    `should_go` is given a candidate and the models that are still loaded. A model that is in use,
    or is a step of an ensemble that is still loaded, is no candidate.
    """
    staying = sorted(residents, key=lambda model: model.used_ns)
    chosen: list[str] = []
    while True:
        steps = {step for model in staying for step in model.steps}
        free = (model for model in staying if not (model.is_in_use or model.name in steps))
        oldest = next(free, None)
        if oldest is None or not should_go(oldest, staying):
            return chosen
        staying.remove(oldest)
        chosen.append(oldest.name)

"""Limits how often a standing fault is reported, since every flagged request is kept."""

from collections import OrderedDict
from collections.abc import Hashable

REPEAT_NS = 60 * 10**9
_MAX_KEYS = 1024


class Throttle:
    """Allows one report a minute for each key."""

    def __init__(self) -> None:
        self._allowed_ns: OrderedDict[Hashable, int] = OrderedDict()

    def allows(self, key: Hashable, now_ns: int) -> bool:
        """Say whether the fault may be reported now. If so, it counts as reported."""
        if key in self._allowed_ns and now_ns - self._allowed_ns[key] < REPEAT_NS:
            return False
        self._allowed_ns[key] = now_ns
        self._allowed_ns.move_to_end(key)
        if len(self._allowed_ns) > _MAX_KEYS:
            self._allowed_ns.popitem(last=False)
        return True

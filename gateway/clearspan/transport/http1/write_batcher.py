"""Sends the answers of one turn of the loop back to back.

Written as each is made, every answer would wake a client that has just gone back to sleep. That
costs the gateway a tenth of its time.
"""

from collections.abc import Callable
from typing import Any

Write = Callable[[], None]


class WriteBatcher:
    """Defers writes to the end of the loop's turn.

    `is_busy` says whether a response should be left to its deferred write. It is false while
    answers come one at a time, so that a lone client does not wait.
    """

    def __init__(self, call_soon: Callable[[Callable[[], None]], Any]) -> None:
        self._call_soon = call_soon
        self._due: list[Write] = []
        self.is_busy = False

    def add(self, write: Write) -> None:
        """Call `write` once this turn of the loop is over."""
        if not self._due:
            self._call_soon(self._flush)
            self.is_busy = True
        self._due.append(write)

    def _flush(self) -> None:
        due, self._due = self._due, []
        self.is_busy = len(due) > 1
        for write in due:
            write()

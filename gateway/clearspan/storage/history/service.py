"""The gateway's interface to its history."""

from ...tracing.changes import Change


class History:
    """Keeps summaries of requests, and changes."""

    def __init__(self) -> None:
        self.changes: list[Change] = []

    def add_change(self, change: Change) -> None:
        self.changes.append(change)

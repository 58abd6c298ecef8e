"""Keeps a gRPC stream's answers in the order of its requests. It does no I/O.

As in Triton, this holds for models that are not decoupled. Other requests never `join`.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

R = TypeVar("R", bound=Hashable)
M = TypeVar("M")


class StreamOrder(Generic[R, M]):
    """Holds each request's messages until it and all that joined before it are finished."""

    def __init__(self) -> None:
        self._held: OrderedDict[R, list[M]] = OrderedDict()
        self._finished: set[R] = set()

    def join(self, request: R) -> None:
        """Give a request its place in the order, unless it has one."""
        self._held.setdefault(request, [])

    def is_oldest(self, request: R) -> bool:
        return next(iter(self._held), None) is request

    def hold(self, request: R, message: M) -> bool:
        """Keep a message for later. Returns False if its request is not ordered."""
        if (messages := self._held.get(request)) is not None:
            messages.append(message)
        return messages is not None

    def finish(self, request: R) -> list[tuple[R, M]]:
        """Note that a request has no more to say. Returns the messages whose turn has come."""
        if request in self._held:
            self._finished.add(request)
        released = []
        while self._finished and (oldest := next(iter(self._held))) in self._finished:
            self._finished.remove(oldest)
            released += [(oldest, message) for message in self._held.pop(oldest)]
        return released

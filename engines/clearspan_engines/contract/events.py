"""Span events. Workers stamp them, and the gateway files them in the request's record."""

from typing import Any, Literal

from msgspec import Struct

FutureKind = Literal["execute", "task", "thread", "job", "call", "sender"]
FutureState = Literal["created", "running", "done", "failed", "cancelled", "leaked"]
LogLevel = Literal["debug", "info", "warning", "error"]


class Event(Struct, array_like=True):
    # time.monotonic_ns(), which all processes of one machine share.
    at_ns: int
    name: str
    attributes: dict[str, Any]
    # It belongs to a batch, so each member shows it.
    shared: bool = False

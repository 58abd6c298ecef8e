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


def span_event(
    name: str,
    start_ns: int,
    end_ns: int,
    attributes: dict[str, Any] | None = None,
    *,
    error: str = "",
    id: str = "",
    parent: str = "",
    shared: bool = False,
) -> Event:
    """A finished span of an engine's or a model's own, which shows below `execute`.

    It travels and is stored as an event. `id` and `parent` nest such spans in one another.
    """
    span = {"name": name, "end_ns": end_ns, "attributes": attributes or {}}
    optional = {"error": error, "id": id, "parent": parent}
    return Event(start_ns, "span", span | {k: v for k, v in optional.items() if v}, shared)

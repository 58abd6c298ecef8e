"""Span events. Workers stamp them, and the gateway files them in the request's record."""

from typing import Any, Literal

from msgspec import Struct

FutureKind = Literal["execute", "task", "thread", "job", "call", "sender"]
FutureState = Literal["created", "running", "done", "failed", "cancelled", "leaked"]
LogLevel = Literal["debug", "info", "warning", "error"]
# An event of this name says, in its attribute `stage`, what a load has begun to do.
LOAD_STAGE = "load_stage"
# An event of this name says that an engine ran several requests' ragged inputs end to end.
RAGGED_BATCH = "ragged_batch"


class Event(Struct, array_like=True):
    """Something that happened during a request.

    `at_ns` is from `time.monotonic_ns()`, which all processes of one machine share. A `shared`
    event belongs to a batch, so the trace of each member shows it.
    """

    at_ns: int
    name: str
    attributes: dict[str, Any]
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
    """Make the event for a finished span of an engine or a model, which shows below `execute`.

    `id` and `parent` nest such spans in one another.
    """
    span = {"name": name, "end_ns": end_ns, "attributes": attributes or {}}
    optional = {"error": error, "id": id, "parent": parent}
    return Event(start_ns, "span", span | {k: v for k, v in optional.items() if v}, shared)

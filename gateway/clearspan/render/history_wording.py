"""Words for the history's changes and causes, which the terminal and the console share."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from clearspan_engines.protocol.values import format_value

from .. import wording
from ..tracing.schema import Document

JUMPS_TITLE = "Values that jumped at a deploy"
_MODELS_NAMED = 4


class ChangeLine(NamedTuple):
    """A sentence about one or more changes, and the last of them."""

    text: str
    change: Document


def change_lines(changes: Sequence[Document]) -> list[ChangeLine]:
    """Describe changes, oldest first. Loads that changed nothing share a line, as do repeats."""
    several_servers = len({change["server"] for change in changes}) > 1
    lines = []
    for (server, what), run in groupby(changes, lambda c: (c["server"], _what_happened(c))):
        members, where = list(run), f" (on {server})" if several_servers else ""
        if what and members[0]["kind"] == "load":  # The time of each deploy matters.
            lines += [ChangeLine(what + where, load) for load in members]
            continue
        text = what or _plain_loads(members)
        text += f", {len(members):,} times" if what and len(members) > 1 else ""
        lines.append(ChangeLine(text + where, members[-1]))
    return lines


def cause_extent(cause: Document) -> str:
    """Say what a diagnosis's cause costs, and since when."""
    since = cause["since_ns"] and wording.clock(cause["since_ns"])
    when = f"since {since}" if since else "with no clear start"
    if last_ns := cause["context"].get("last_ns"):
        when += f", and last at {wording.clock(last_ns)}"
    if "until_ns" in cause:
        when = f"{f'from {since} ' if since else ''}until {wording.clock(cause['until_ns'])}"
    if not cause["size_ns"]:
        return when
    size = f"{wording.duration(cause['size_ns'])} a request"
    return f"it costs {size}, or {wording.percent(cause['share'])} of the time, {when}"


def jump_sentence(jump: Document) -> str:
    """Say how a tensor's range changed, and at which deploy."""
    deploy = jump["deploy"]
    return (
        f"{jump['side']} `{jump['tensor']}` of `{jump['model']}` went from "
        f"{_value_range(jump['before'])} to {_value_range(jump['after'])} when "
        f"{_what_happened(deploy)} at {wording.clock(deploy['time_ns'])}"
    )


def _value_range(figures: Document) -> str:
    low, high, mean = (format_value(figures[name]) for name in ("low", "high", "mean"))
    share = figures["non_finite_share"]
    non_finite = f", {wording.percent(share)} NaN or infinite" if share else ""
    return f"[{low}, {high}] (mean {mean}{non_finite})"


def period(first_ns: int, last_ns: int) -> str:
    first, last = wording.clock(first_ns), wording.clock(last_ns)
    return f"at {first}" if first == last else f"from {first} to {last}"


def _what_happened(change: Document) -> str:
    """Describe a change, or return "" for a load that changed nothing."""
    model = f"`{change['model']}`"
    match change["kind"]:
        case "server_start":
            return "the server started"
        case "restart":
            return f"instance {change['detail']} of {model} restarted"
        case "load_failed":
            return f"{model} failed to load"
    if "version" in change["changed"]:
        also = ", with a new config" if "config" in change["changed"] else ""
        return f"{model} version {change['version']} was deployed{also}"
    if change["changed"]:
        new = {"config": "a new config", "code": "new code"}[change["changed"][0]]
        return f"{model} version {change['version']} got {new}"
    return ""


def _plain_loads(loads: Sequence[Document]) -> str:
    names = list(dict.fromkeys(f"`{load['model']}`" for load in loads))
    more = f" and {len(names) - _MODELS_NAMED:,} more" if len(names) > _MODELS_NAMED else ""
    # The line bears the time of the last load, which on demand may be long after the first.
    first, last = (wording.clock(load["time_ns"]) for load in (loads[0], loads[-1]))
    since = "" if first == last else f" (the first at {first})"
    return f"{', '.join(names[:_MODELS_NAMED])}{more} loaded{since}"

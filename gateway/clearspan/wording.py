"""Formats times, sizes, counts and tensors as a person would say them."""

from collections.abc import Iterable
from datetime import date, datetime
from typing import Any

SHORT_ID_CHARS = 8
_SECOND_NS = 10**9


def duration(ns: float) -> str:
    """Format a duration in at most seven characters, for anything under 1,000 days."""
    if ns < 999_500:
        return f"{ns / 1e6:.2f} ms" if ns >= 5000 else "0 ms"
    if ns < 999_500_000:
        return f"{_rounded(ns / 1e6)} ms"
    seconds = round(ns / _SECOND_NS)
    if seconds < 120:
        return f"{_rounded(ns / _SECOND_NS)} s"
    if seconds < 3600:
        return f"{seconds // 60}m {seconds % 60:02}s"
    hours = seconds // 3600
    return f"{hours}h {seconds // 60 % 60:02}m" if hours < 48 else f"{hours // 24} d"


def size(count: float) -> str:
    if count < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB"):
        count /= 1024
        if count < 1024:
            return f"{_rounded(count)} {unit}"
    return f"{_rounded(count / 1024)} GiB"


def _rounded(number: float) -> str:
    return f"{number:.1f}" if number < 9.95 else f"{number:.0f}"


def times(ratio: float) -> str:
    return f"{_rounded(ratio) if ratio < 1000 else f'{ratio:,.0f}'} times"


def percent(share: float) -> str:
    """Format a share. One near nothing or everything gets a decimal, and a tiny one is not 0%."""
    if 0 < share < 0.0005:
        return "<0.1%"
    return f"{share:.1%}" if 0 < share < 0.0095 or 0.995 <= share < 0.9995 else f"{share:.0%}"


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 9.95 else f"{per_second:.2g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def how_often(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def clock(wall_ns: int) -> str:
    """Format a time in the local zone, with the day unless it is today."""
    moment = datetime.fromtimestamp(wall_ns // _SECOND_NS)
    return f"{moment:%H:%M:%S}" if moment.date() == date.today() else f"{moment:%b %d %H:%M:%S}"


def short_id(id: str) -> str:
    return id[:SHORT_ID_CHARS]


def shape(dims: Iterable[int]) -> str:
    return f"[{','.join(map(str, dims))}]"


def tensor(document: dict[str, Any]) -> str:
    layout = f"{document['datatype']} {shape(document['shape'])}"
    return f"{document['name']} {layout} {size(document['bytes'])}"


def future(document: dict[str, Any]) -> str:
    kind, name = document["kind"], document.get("name", "")
    if kind in ("execute", "sender") or not name:  # These have no names of their own.
        return str(name or kind)
    return f"{kind} `{name}`"


def tensors(documents: Iterable[dict[str, Any]]) -> str:
    return ", ".join(map(tensor, documents))

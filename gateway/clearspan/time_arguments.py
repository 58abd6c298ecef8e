"""Reads the durations and times that people type. Each parser raises ValueError for bad text."""

import re
from datetime import date, datetime, time, timedelta
from time import time_ns

_UNIT_NS = {"us": 1e3, "ms": 1e6, "s": 1e9, "m": 60e9, "h": 3600e9, "d": 86_400e9, "w": 604_800e9}
_TERM = r"(\d{1,12}(?:\.\d+)?) ?(us|ms|s|m|h|d|w)"
_MAX_NS = 2**63 - 1


def parse_duration(text: str) -> int:
    """Convert a duration such as 250ms or 1h30m to nanoseconds."""
    if not re.fullmatch(f"(?:{_TERM})+", text):
        raise ValueError(f"{text!r} is not a duration like 250ms, 1.5s, 10m or 2h")
    terms = re.findall(_TERM, text)
    return min(_MAX_NS, round(sum(float(number) * _UNIT_NS[unit] for number, unit in terms)))


def parse_time(text: str) -> int:
    """Convert an age, a time of day or an ISO date to nanoseconds since 1970.

    A time of day means the last time that the clock showed it.
    """
    try:
        if re.fullmatch(f"(?:{_TERM})+", text):
            at_ns = time_ns() - parse_duration(text)
        elif re.fullmatch(r"\d\d?:\d\d(:\d\d)?", text):
            hour, minute, second = map(int, f"{text}:0".split(":")[:3])
            when = datetime.combine(date.today(), time(hour, minute, second))
            when -= timedelta(days=when > datetime.now())
            at_ns = round(when.timestamp() * 1e9)
        else:
            at_ns = round(datetime.fromisoformat(text).timestamp() * 1e9)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not an age like 10m, or a time like 14:05 or 2026-03-01T14:05"
        ) from None
    return max(1, min(_MAX_NS, at_ns))


def format_time(wall_ns: int) -> str:
    """Spell a time, to the second, so that `parse_time` reads it back."""
    return datetime.fromtimestamp(wall_ns // 10**9).isoformat()

"""The range of a tensor's values under one build of its model, as the history keeps it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from clearspan_engines.protocol.values import ValueRange

_MAX_RANGES = 512


class BuildRange(Struct, array_like=True, gc=False, frozen=True):
    """A range over calls that were sampled from `first_ns` to `last_ns`, by the wall clock."""

    model: str
    version: str
    digest: str
    first_ns: int
    last_ns: int
    values: ValueRange

    @property
    def subject(self) -> tuple[str, str, str]:
        return self.model, self.values.side, self.values.tensor

    @property
    def build(self) -> tuple[str, str]:
        return self.version, self.digest


def merge_ranges(ranges: Iterable[BuildRange]) -> list[BuildRange]:
    """Join the ranges of each tensor and build. Past a limit, the oldest are dropped."""
    groups: dict[tuple[str, ...], list[BuildRange]] = defaultdict(list)
    for each in ranges:
        groups[*each.subject, *each.build].append(each)
    merged = sorted(map(joined, groups.values()), key=lambda each: each.last_ns)
    return merged[-_MAX_RANGES:]


def joined(ranges: Sequence[BuildRange]) -> BuildRange:
    """Average some ranges of one tensor, each weighted by its calls."""
    parts = [each.values for each in ranges]
    calls = sum(part.calls for part in parts)
    figures = {
        name: sum(getattr(part, name) * (part.calls / calls) for part in parts)
        for name in ("low", "high", "mean", "spread", "non_finite_share")
    }
    return replace(
        ranges[-1],
        first_ns=min(each.first_ns for each in ranges),
        last_ns=max(each.last_ns for each in ranges),
        values=replace(parts[-1], calls=calls, **figures),
    )

"""Groups the entries of /debug/findings, and filters them by model or by time."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..tracing.occurrences import Burst
from ..tracing.schema import Document

_SEVERITIES = ("error", "warning", "info")


class FindingGroup(NamedTuple):
    """The entries of one code and severity, the most frequent first."""

    code: str
    severity: str
    entries: list[Document]

    @property
    def total(self) -> int:
        return sum(entry["count"] for entry in self.entries)


def finding_groups(entries: Iterable[Document]) -> list[FindingGroup]:
    """Group entries by their codes: errors first, and then the most frequent."""
    by_code: dict[tuple[str, str], list[Document]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: -entry["count"]):
        by_code[entry["code"], entry["severity"]].append(entry)
    groups = [FindingGroup(*key, of_code) for key, of_code in by_code.items()]
    return sorted(groups, key=lambda group: (_SEVERITIES.index(group.severity), -group.total))


def findings_between(entries: Iterable[Document], since_ns: int, until_ns: int) -> list[Document]:
    """Keep the entries that occurred in a window, each with only that window's count and bursts.

    An entry's `is_estimate` says that a burst lay across an end of the window, and was divided.
    """
    kept = []
    for entry in entries:
        # A server of an earlier release gives no bursts.
        given = entry.get("bursts") or [(entry["first_ns"], entry["last_ns"], entry["count"])]
        whole = [Burst(*b) for b in given if b[1] >= since_ns and b[0] <= until_ns]
        if bursts := [_clipped(burst, since_ns, until_ns) for burst in whole]:
            count = sum(burst.times for burst in bursts)
            kept.append(entry | {"bursts": bursts, "count": count, "is_estimate": bursts != whole})
    return kept


def _clipped(burst: Burst, since_ns: int, until_ns: int) -> Burst:
    first_ns, last_ns = max(burst.first_ns, since_ns), min(burst.last_ns, until_ns)
    share = (last_ns + 1 - first_ns) / (burst.last_ns + 1 - burst.first_ns)
    return Burst(first_ns, last_ns, max(1, round(share * burst.times)))


def models_of(finding: Document) -> list[object]:
    """List the model at fault and those that called it, on its own server and on gateways."""
    path = finding["context"].get("call_path")
    relaying = [model for relay in finding.get("relayed_by", ()) for model in relay["models"]]
    return [finding["context"].get("model"), *(path if isinstance(path, list) else ()), *relaying]

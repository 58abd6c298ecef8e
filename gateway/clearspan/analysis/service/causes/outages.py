"""Reports a model that has no worker now. This is no finder, since an outage leaves no samples."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from clearspan_engines.findings.finding import Finding

from .... import wording
from ....tracing.schema import Document

# A quicker restart is over before anyone could act on it. If it recurs, `restarts` names it.
_MIN_OUTAGE_NS = 5 * 10**9


class Outage(NamedTuple):
    """A model that lost its last worker at `wall_ns`, for the reason `finding`."""

    model: str
    wall_ns: int
    age_ns: int
    finding: Finding


def outage_causes(outages: Iterable[Outage]) -> Iterator[Document]:
    """Yield a cause for each model that stays down, in the form that `Cause.document` gives."""
    for model, wall_ns, age_ns, finding in outages:
        if age_ns >= _MIN_OUTAGE_NS:
            yield {
                "kind": "outage",
                "model": model,
                "message": f"`{model}` has no worker, because of `{finding.code}`",
                "hint": f"`clearspan findings --model {model}` has the details; it is being "
                "restarted, and the log shows that load's progress",
                "size_ns": 0,
                "share": 1.0,
                "since_ns": wall_ns,
                "evidence": [f"it has been down for {wording.duration(age_ns)}"],
                "context": {"code": finding.code},
                "example_ids": [],
            }

"""Keeps apart what two servers of a fleet both count, so that a query can count it once.

The label `relayed="true"` is on a node's series for the requests that a gateway passed on, and on a
gateway's series for the findings that came back. All other series lack the label.
"""

from collections.abc import Callable, Iterator

from prometheus_client.core import Metric

from clearspan_engines.findings.finding import Finding

from ..tracing.finding_counts import is_relayed
from ..tracing.recorder import Meter
from ..tracing.records import Record
from .requests import RequestMeter

_LABEL = {"relayed": "true"}


class RelaySplitter(Meter):
    """The recorder's meter. It gives each request and finding to one of two `RequestMeter`s."""

    def __init__(self, new_meter: Callable[[], RequestMeter]) -> None:
        self._direct = new_meter()
        self._relayed = new_meter()
        self._is_node = False

    def ended(self, record: Record, is_linkable: bool) -> None:
        if record.caller:
            self._is_node = True
            self._relayed.ended(record, is_linkable)
        else:
            self._direct.ended(record, is_linkable)

    def found(self, finding: Finding, record: Record | None) -> None:
        (self._relayed if is_relayed(finding) else self._direct).found(finding, record)

    def take_exemplars(self) -> list[Record]:
        return self._direct.take_exemplars() + self._relayed.take_exemplars()

    def families(self, serving: set[str]) -> Iterator[Metric]:
        pairs = zip(self._direct.families(serving), self._relayed.families(serving), strict=True)
        for family, relayed in pairs:
            # A server that no gateway calls is spared a second set of series that stay at 0.
            if self._is_node or family.name == "clearspan_findings":
                family.samples += [s._replace(labels=s.labels | _LABEL) for s in relayed.samples]
            yield family

"""The data and the links that every section of a request's page is drawn from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from .... import wording
from ....analysis.tree import SpanNode, tree_of
from ....analysis.verdict import verdict_document
from ....tracing.schema import Document


def _nowhere(_: str) -> str:
    return ""


@dataclass(frozen=True)
class ReportLinks:
    """The URLs of a model, a request and a finding's code. A lone file has none."""

    model: Callable[[str], str] = _nowhere
    request: Callable[[str], str] = _nowhere
    finding: Callable[[str], str] = _nowhere
    flags: str = ""  # A suggested command needs these flags in order to read from the same place.


@dataclass(frozen=True)
class RequestReport:
    """A trace, with its baseline from /debug/surroundings, or else the reason that it has none."""

    trace: Document
    baseline: Document | None = None
    baseline_problem: str = ""
    links: ReportLinks = field(default_factory=ReportLinks)
    clock: Callable[[int], str] = wording.clock

    @cached_property
    def root(self) -> SpanNode:
        return tree_of(self.trace)

    @cached_property
    def request(self) -> SpanNode:
        """The request's own span. It is below the root if another server's request called it."""
        own = (node for node in self.root.walk() if node.span["span_id"] == self.trace["span_id"])
        return next(own, self.root)

    @cached_property
    def verdict(self) -> Document:
        return verdict_document(self.trace, self.baseline)

"""The exception through which a finding fails a test."""

import textwrap
from collections.abc import Sequence

from clearspan_engines.findings.finding import Finding

from ..render.terminal.finding import render_finding
from ..text import printable
from .arrays import Outputs


class FindingError(AssertionError):
    """One or more findings, explained as the server would explain them.

    `finding` is the first of `findings`, and `code` is its code. If this comes from `infer_batch`,
    `results` has each request's outputs, or its own FindingError.
    """

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(list(findings))
        self.findings = list(findings)
        self.finding = self.findings[0]
        self.code = self.finding.code
        self.results: list[Outputs | FindingError] = []

    def __str__(self) -> str:
        return "\n\n".join(map(_explain, self.findings))


def _explain(finding: Finding) -> str:
    traceback = "\n".join(map(printable, finding.traceback.splitlines()))
    return f"{render_finding(finding).plain}\n{textwrap.indent(traceback, '    ')}".rstrip()

"""Why captured requests cannot be run again."""

import re

from clearspan_engines.findings.finding import Finding

_TRACE_POINTER = re.compile(r" \(clearspan why \w+\)")


class ReplayError(Exception):
    """A replay cannot go on. The message is a sentence for the user."""


class ModelsFailedError(ReplayError):
    """Models did not load on a private server. Each finding says why one did not."""

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__(" ".join(f"{finding.message}." for finding in findings))
        self.findings = findings


def without_trace(message: str) -> str:
    """Remove an error's pointer to its trace, which is gone with its private server."""
    return _TRACE_POINTER.sub("", message)

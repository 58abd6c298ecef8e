"""Keeps a loaded model's findings, and decides which of them fail the test, and when."""

import threading
from collections.abc import Collection, Iterable
from typing import Any

from clearspan_engines.findings.catalogue import CATALOGUE
from clearspan_engines.findings.catalogue.configs import GPU_MISSING, SETTING_IGNORED
from clearspan_engines.findings.finding import Finding, near_match

from ..tracing.log import Log
from ..tracing.recorder import Meter, Recorder
from ..tracing.records import Record

# These warnings are about this machine or this server, and the model itself may be right.
_HARMLESS_WARNINGS = (GPU_MISSING.name, SETTING_IGNORED.name)


class FindingLog(Meter):
    """Hears every finding of `recorder`, which drops repeats and muted ones as in a server."""

    def __init__(self, allow: Iterable[str]) -> None:
        self._allowed = {allow} if isinstance(allow, str) else set(allow)
        for code in self._allowed - CATALOGUE.keys():
            meant = near_match(str(code), CATALOGUE)
            advice = f"did you mean `{meant}`?" if meant else "`clearspan explain` lists them"
            raise ValueError(f"`allow` has {code!r}, which is not a finding's code; {advice}")
        self.recorder = Recorder(_SilentLog(), keep=lambda record: None)
        self.recorder.meter = self
        self.seen: list[Finding] = []
        self._unraised: list[tuple[Finding, Record | None]] = []
        self._lock = threading.Lock()

    def found(self, finding: Finding, record: Record | None) -> None:
        with self._lock:
            self.seen.append(finding)
            if self.fails(finding):
                self._unraised.append((finding, record))

    def fails(self, finding: Finding) -> bool:
        is_harmless = finding.severity == "warning" and finding.code in _HARMLESS_WARNINGS
        return not (finding.severity == "info" or is_harmless or finding.code in self._allowed)

    def take(self, owners: Collection[Record]) -> list[Finding]:
        """Return the findings of these requests that have yet to be raised, and forget them."""
        return self._take({record.span_id for record in owners})

    def take_late(self) -> list[Finding]:
        """Do the same for the findings of ended requests, and for those of no request."""
        return self._take(None)

    def _take(self, span_ids: set[str] | None) -> list[Finding]:
        def is_wanted(record: Record | None) -> bool:
            if span_ids is None:
                return record is None or record.kind == "event" or bool(record.end_ns)
            return record is not None and record.span_id in span_ids

        with self._lock:
            unraised, self._unraised = self._unraised, []
            taken = []
            for finding, record in unraised:
                if is_wanted(record):
                    taken.append(finding)
                else:
                    self._unraised.append((finding, record))
        return taken


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """Drop repeats, since one exception fails every request of its batch. Errors come first."""
    unique: dict[tuple[str, ...], Finding] = {}
    for finding in findings:
        unique.setdefault((*finding.key, finding.message), finding)
    return sorted(unique.values(), key=lambda finding: finding.severity == "warning")


class _SilentLog(Log):
    """Writes nothing, because a finding reaches the test as an exception."""

    def __init__(self) -> None:
        pass

    def write(self, level: str, event: str, /, **fields: Any) -> None:
        pass

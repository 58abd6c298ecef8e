"""Counts findings by their cause, so that a repeat is not logged again but a new cause is.

Findings with one code, model and place form a group. Within it, each cause has an entry of its
own. A client can invent causes without end, by varying a name in each request, so a group holds
only so many, and counts the rest together under a message that names none of them.
"""

import re
from collections import OrderedDict
from dataclasses import dataclass, field

from msgspec.structs import replace

from clearspan_engines.findings.catalogue.tensors import NAN_OUTPUT
from clearspan_engines.findings.finding import Finding

from .occurrences import Burst, add_occurrence, joined_bursts, remove_occurrence
from .records import Record

MAX_ENTRIES = 1000
_MAX_CAUSES_PER_GROUP = 16
# A cause that has been quiet for this long gives up its entry when its group is full. That bounds
# the rate of log lines, without hiding new causes for good after one flood.
_QUIET_NS = 60 * 10**9
_MAX_COMPARED_CHARS = 1000
_GROUP_KEYS = ("model", "version", "where", "muted")
# This matches a name in backticks, which is kept, or else a figure: a word with a digit in it, such
# as a size, an address or an ID, or a list of them. A datatype such as FP32 is not a figure.
_FIGURE = r"-?\b(?![A-Z]+\d{1,2}\b)(?=[a-zA-Z_]*\d)\w+"
_NAME_OR_FIGURES = re.compile(rf"(`[^`]*`)|{_FIGURE}(?:(?:[-.:]|, ?){_FIGURE})*")

Group = tuple[str, ...]
Cause = tuple[str, ...]
_OTHER_CAUSES: Cause = ()


def cause_of(finding: Finding) -> Cause:
    """Return a key that is the same for true repeats, and differs between unlike findings."""
    context = finding.context
    if finding.source and "exception" in context:
        # One line that raises one type of exception is one fault, whatever values it quotes.
        root_type = str(context.get("root_cause", "")).partition(":")[0]
        return (*finding.key, str(context["exception"]), root_type)
    return (*finding.key, mask_figures(finding.message))


def mask_figures(message: str) -> str:
    """Return the part of a message that repeats of one fault have in common."""
    return _NAME_OR_FIGURES.sub(lambda match: match[1] or "#", message[:_MAX_COMPARED_CHARS])


def is_relayed(finding: Finding) -> bool:
    """Say whether a gateway has this finding from a remote model, whose server may count it too."""
    if finding.code == NAN_OUTPUT.name:
        return "endpoint" in finding.context
    return "remote_span_id" in finding.context


@dataclass(slots=True)
class FindingCount:
    """How often one cause has occurred, and its latest occurrence.

    Servers exchange these through Redis, so a new field needs a default.
    """

    finding: Finding  # This is the latest one, and the IDs below are its request's.
    first_wall_ns: int
    last_wall_ns: int
    trace_id: str = ""
    span_id: str = ""
    count: int = 0
    bursts: list[Burst] = field(default_factory=list)


class FindingCounts:
    """A bounded table of the causes seen so far, which `clearspan findings` lists."""

    def __init__(self) -> None:
        self.revision = 0  # This rises with every change, so a copy can be known to be current.
        # Both tables are in order of last use, the oldest first.
        self._entries: OrderedDict[tuple[Group, Cause], FindingCount] = OrderedDict()
        self._causes: dict[Group, dict[Cause, FindingCount]] = {}

    def is_new(self, finding: Finding, wall_ns: int) -> bool:
        """Whether `add` would make a new entry for this finding."""
        return self._key_for(finding, wall_ns) not in self._entries

    def add(self, finding: Finding, record: Record | None, wall_ns: int) -> bool:
        """Count a finding. Returns whether it got a new entry, and so deserves a log line."""
        group, cause = key = self._key_for(finding, wall_ns)
        is_new = key not in self._entries
        entry = self._entry(group, cause, finding, wall_ns)
        entry.count += 1
        add_occurrence(entry.bursts, wall_ns)
        self.revision += 1
        if record is not None:
            entry.trace_id, entry.span_id = record.trace_id, record.span_id
        if len(self._causes.get(group, ())) > _MAX_CAUSES_PER_GROUP:
            self._retire_quietest(group)
        while len(self._entries) > MAX_ENTRIES:
            self._remove(*next(iter(self._entries)))
        return is_new

    def retract(self, finding: Finding) -> None:
        """Take back one count, for a warning that has been replaced by the error it led to."""
        group = _group_of(finding)
        entry = self._entries.get((group, cause_of(finding)))
        if entry := entry or self._entries.get((group, _OTHER_CAUSES)):
            entry.count = max(0, entry.count - 1)
            remove_occurrence(entry.bursts)
            self.revision += 1

    def newest_first(self) -> list[FindingCount]:
        return [entry for entry in reversed(self._entries.values()) if entry.count]

    def snapshot(self) -> list[FindingCount]:
        """Copy the entries, newest first, so that a thread can read them while counting goes on."""
        return [
            FindingCount(
                e.finding,
                e.first_wall_ns,
                e.last_wall_ns,
                e.trace_id,
                e.span_id,
                e.count,
                [*e.bursts],
            )
            for e in self.newest_first()
        ]

    def _key_for(self, finding: Finding, wall_ns: int) -> tuple[Group, Cause]:
        group, cause = _group_of(finding), cause_of(finding)
        causes = self._causes.get(group, {})
        if cause in causes or len(causes) < _MAX_CAUSES_PER_GROUP:
            return group, cause
        quietest = next(iter(causes.values()))
        has_room = abs(wall_ns - quietest.last_wall_ns) > _QUIET_NS  # The clock may step back.
        return group, cause if has_room else _OTHER_CAUSES

    def _entry(self, group: Group, cause: Cause, finding: Finding, wall_ns: int) -> FindingCount:
        """Find or make the entry, and mark it as the most recently used."""
        entry = self._remove(group, cause) or FindingCount(finding, wall_ns, wall_ns)
        entry.last_wall_ns = wall_ns
        self._entries[group, cause] = entry
        if cause == _OTHER_CAUSES:
            entry.finding = _without_cause(finding)
        else:
            entry.finding = finding
            self._causes.setdefault(group, {})[cause] = entry
        return entry

    def _retire_quietest(self, group: Group) -> None:
        """Merge the group's least recent cause into its entry for all other causes."""
        cause, retired = next(iter(self._causes[group].items()))
        self._remove(group, cause)
        if others := self._entries.get((group, _OTHER_CAUSES)):
            others.count += retired.count
            others.bursts = joined_bursts(others.bursts, retired.bursts)
            others.first_wall_ns = min(others.first_wall_ns, retired.first_wall_ns)
        else:
            retired.finding = _without_cause(retired.finding)
            self._entries[group, _OTHER_CAUSES] = retired

    def _remove(self, group: Group, cause: Cause) -> FindingCount | None:
        causes = self._causes.get(group, {})
        if causes.pop(cause, None) and not causes:
            del self._causes[group]
        return self._entries.pop((group, cause), None)


def _group_of(finding: Finding) -> Group:
    return (finding.code, *(str(finding.context.get(key, "")) for key in _GROUP_KEYS))


def _without_cause(finding: Finding) -> Finding:
    return replace(
        finding,
        message="other findings with this code, whose causes are too many to list",
        hint=f"list their requests with `clearspan traces --code {finding.code}`",
        context={key: finding.context[key] for key in _GROUP_KEYS if key in finding.context},
        traceback="",
    )

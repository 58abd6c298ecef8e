"""Joins several servers' findings, or their running requests, into one document."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from clearspan_engines.findings.finding import Finding

from ...analysis.documents import finding_counts_document
from ...tracing.finding_counts import MAX_ENTRIES, FindingCount, cause_of, is_relayed, mask_figures
from ...tracing.occurrences import Burst, joined_bursts
from ...tracing.schema import Document
from .fleet import Reply


@dataclass(eq=False)
class _FleetCount:
    """One cause, over all the servers that found it and the gateways that passed it on."""

    total: FindingCount
    servers: Counter[str] = field(default_factory=Counter)
    span_ids: set[str] = field(default_factory=set)  # This has each server's latest request.
    bursts: list[list[Burst]] = field(default_factory=list)
    relays: list["_FleetCount"] = field(default_factory=list)

    def add(self, server: str, entry: FindingCount) -> None:
        self.bursts.append(entry.bursts)
        self.servers[server] += entry.count
        self.span_ids.add(entry.span_id)
        self.total = replace(
            max(self.total, entry, key=lambda each: each.last_wall_ns),
            count=self.servers.total(),
            first_wall_ns=min(self.total.first_wall_ns, entry.first_wall_ns),
        )


def merged_findings(
    replies: Sequence[Reply[list[FindingCount]]], *, private: bool, with_bursts: bool = False
) -> Document:
    """Build /debug/findings, with an entry for each cause however many servers have it."""
    by_cause: dict[tuple[str, ...], _FleetCount] = {}
    for reply in replies:
        for entry in reply.body:
            key = (entry.finding.severity, *cause_of(entry.finding))
            by_cause.setdefault(key, _FleetCount(entry)).add(reply.server, entry)
    counts = list(by_cause.values())
    if len(replies) > 1:  # One server's own order is right even if its clock has stepped.
        counts = _fold_relayed(counts)
        counts.sort(key=lambda count: count.total.last_wall_ns, reverse=True)
    del counts[MAX_ENTRIES:]
    document = finding_counts_document([count.total for count in counts], private=private)
    for finding, count in zip(document["findings"], counts, strict=True):
        finding["servers"] = [{"server": s, "count": n} for s, n in count.servers.most_common()]
        finding["relayed_by"] = _relays(count)
        if with_bursts:
            finding["bursts"] = list(map(list, joined_bursts(*count.bursts)))
    servers = {reply.server: reply.is_current for reply in replies}
    return document | {"servers": [{"server": s, "answered": a} for s, a in servers.items()]}


def merged_running(replies: Sequence[Reply[Document]], limit: int) -> Document:
    """Build /debug/running. The first reply is this server's, and gives `models` and the clock."""
    requests = [request for reply in replies for request in reply.body["requests"]]
    # Ages are compared, and not start times, because the servers' clocks may differ.
    requests.sort(key=lambda request: request["duration_ns"], reverse=True)
    left_out = sum(reply.body["more_requests"] for reply in replies)
    return replies[0].body | {
        "requests": requests[:limit],
        "more_requests": left_out + len(requests[limit:]),
        "servers": [
            {"server": reply.server, "id": reply.id}
            | {key: reply.body[key] for key in ("clock_ns", "models")}
            for reply in replies
        ],
    }


def _fold_relayed(counts: list[_FleetCount]) -> list[_FleetCount]:
    """Put each finding that a gateway got from a node under the node's own, if that is here."""
    by_subject = defaultdict(list)
    for count in counts:
        finding = count.total.finding
        by_subject[_subject(finding, finding.context.get("model"))].append(count)
    origins = {}
    for count in counts:
        finding = count.total.finding
        if is_relayed(finding):
            # An error names the node's model. A warning has only the gateway's name for it.
            model = finding.context.get("failed_model" if finding.severity == "error" else "model")
            if origin := _origin_of(count, by_subject[_subject(finding, model)]):
                origins[count] = origin
    kept = []
    for count in counts:
        path = [count]  # A node may itself be a gateway to a further node.
        while (origin := origins.get(path[-1])) and origin not in path:
            path.append(origin)
        if origin is None and len(path) > 1:
            path[-1].relays.append(count)
        else:
            kept.append(count)
    return kept


def _subject(finding: Finding, model: object) -> tuple[str, str, str]:
    return finding.code, str(model or ""), str(finding.context.get("tensor", ""))


def _origin_of(relayed: _FleetCount, alike: list[_FleetCount]) -> _FleetCount | None:
    """Choose the node's finding by the best evidence: a request, the message, or elimination."""
    finding = relayed.total.finding
    candidates = [
        count
        for count in alike
        if count is not relayed
        and finding.context.get("where") in (None, count.total.finding.context.get("where"))
    ]
    # The gateway has added the node's address to the message.
    message = mask_figures(finding.message.rpartition(" (at ")[0])
    for matches in (
        [count for count in candidates if finding.context.get("remote_span_id") in count.span_ids],
        [count for count in candidates if mask_figures(count.total.finding.message) == message],
        [
            count
            for count in candidates
            if not is_relayed(count.total.finding) and count.servers.keys() - relayed.servers.keys()
        ],
    ):
        if len(matches) == 1:
            return matches[0]
    return None


def _relays(count: _FleetCount) -> list[Document]:
    totals: Counter[str] = Counter()
    models: dict[str, set[str]] = defaultdict(set)
    for relay in count.relays:
        totals += relay.servers
        context = relay.total.finding.context
        for server in relay.servers:
            models[server].update([context["model"], *context.get("call_path", ())])
    return [{"server": s, "count": n, "models": sorted(models[s])} for s, n in totals.most_common()]

"""Builds a request's baseline from the store, which /debug/surroundings/ID serves.

A trace alone cannot say whether it is unusual. The baseline adds what is `usual` for comparable
requests, its peers, and any `change`, such as a deploy, between them and it. For its failed and
longest steps it also adds their neighbours: the other requests in the same batch (`mates`), and
those that held the instance (`ahead`).

probe_store.py and probe_history.py sample the model's past, peers.py chooses from that sample, and
usual.py sums it up.
"""

from collections import defaultdict
from collections.abc import Sequence
from time import monotonic_ns

from msgspec.structs import replace

from ..storage.blocks import Store
from ..storage.history.source import HistorySource
from ..storage.queries import Match, TraceFilter, search
from ..storage.trace_store import StoreView
from ..tracing.ids import inner_span_id
from ..tracing.records import Record
from ..tracing.schema import SCHEMA, Document
from .neighbours import neighbour_documents
from .observations import Builds, Component, Observation, Observations, median_ns, observe_record
from .peers import MIN_SAMPLE, Peers, choose_peers
from .probe_history import probe_history
from .probe_store import probe_store
from .usual import size_document, usual_document

_MIN_TRACED_PEERS = 20  # With this many traces, the coarser samples of the history are not needed.
_MAX_REMOTE_MODELS = 4
_MAX_REMOTE_PARTS = 1000


def baseline_document(
    store: Store, match: Match, running: Sequence[Record] = (), history: HistorySource | None = None
) -> Document:
    """Build the baseline of a request. `running` has the requests that are not yet in the store.

    The `history` stands in for traces that have been dropped. A server's view brings its own.
    """
    record = match.record
    usual = change = None
    if record.steps and record.kind != "load":
        own = observe_record(record if record.end_ns else replace(record, end_ns=monotonic_ns()))
        others = probe_store(store, record)
        if history := history or (store.history if isinstance(store, StoreView) else None):
            others = [*probe_history(history, record, others), *others]
        if peers := choose_peers(own, others):
            usual, change = _usual(store, match, own, peers), _change_document(own, peers)
    return {
        "schema": SCHEMA,
        "span_id": record.span_id,
        "usual": usual,
        "change": change,
        "steps": neighbour_documents(store, match, running),
    }


def _usual(store: Store, match: Match, own: Observation, peers: Peers) -> Document:
    """Summarize the peers, with their remote parts if the request's own are known."""
    traced = [each for each in peers.requests if isinstance(each.source, Record)]
    chosen = traced if len(traced) >= _MIN_TRACED_PEERS else peers.requests
    callees = _callees([match.record], match.tree).get(match.record.span_id, [])
    parts = _remote_parts(store, chosen, callees)
    is_joined = len(parts) >= min(MIN_SAMPLE, len(chosen))
    if is_joined:
        chosen = [each for each in chosen if each.span_id in parts]
    usual = usual_document(chosen, parts if is_joined else {})
    if callees and not is_joined:
        # The peers have one time for a whole remote step, which matches none of the request's.
        remote = {s.model for s in match.record.walk() if s.batch and s.batch.reason == "remote"}
        usual["stages"] = [stage for stage in usual["stages"] if stage["model"] not in remote]
    return usual | {
        "like_size": all(map(own.has_like_input, chosen)),
        "any_size": size_document(peers.any_size or chosen),
    }


def _remote_parts(
    store: Store, peers: Observations, own_parts: list[Record]
) -> dict[str, list[Record]]:
    """Find the records that the peers left in other servers, for the models of `own_parts`."""
    callers = [each.source for each in peers if isinstance(each.source, Record)]
    if not callers:
        return {}
    found: dict[str, Record] = {}
    for model in list(dict.fromkeys(part.model for part in own_parts))[:_MAX_REMOTE_MODELS]:
        meanwhile = TraceFilter(
            model,
            since_wall_ns=min(caller.wall_ns for caller in callers),
            until_wall_ns=max(caller.end_wall_ns for caller in callers),
            limit=_MAX_REMOTE_PARTS,
        )
        found |= {record.span_id: record for record in search(store, meanwhile)}
    return _callees(callers, list(found.values()))


def _callees(callers: Sequence[Record], candidates: Sequence[Record]) -> dict[str, list[Record]]:
    """Map the span ID of each caller that has any to the candidates below it, at any depth."""
    by_parent = defaultdict(list)
    for candidate in candidates:
        by_parent[candidate.parent_id].append(candidate)
    callees = {}
    for caller in callers if candidates else ():
        tree = [caller]
        for part in tree:  # The list grows as callees are found.
            for step in part.walk():
                tree += by_parent.pop(inner_span_id(part.span_id, step.number, "execute"), ())
        if tree[1:]:
            callees[caller.span_id] = tree[1:]
    return callees


def _change_document(own: Observation, peers: Peers) -> Document | None:
    """Describe what lies between the peers and the request: a deploy, or only a slowdown."""
    deploy = peers.deploy
    if not (deploy or peers.now):
        return None
    traced = (each for each in reversed(peers.requests) if isinstance(each.source, Record))
    document: Document = {
        "kind": "shift",
        "at_ns": peers.requests[-1].wall_ns,
        "models": [],
        "slowed": None,
        "requests": len(peers.now),
        "median_ns": median_ns(peers.now) if peers.now else None,
        "example_id": next((each.span_id for each in traced), None),
    }
    if deploy is None:
        return document
    sides = {"before": deploy.old.builds, "after": deploy.new.builds, "now": own.builds}
    models = [
        {"model": component.model, "via": component.via or None}
        | {side: _build_document(builds, component) for side, builds in sides.items()}
        for component in deploy.changed
    ]
    document |= {"kind": "deploy", "at_ns": deploy.wall_ns, "models": models}
    if deploy.slowed:
        times = {"before_ns": deploy.before_ns, "after_ns": deploy.after_ns}
        document["slowed"] = {"model": deploy.slowed, "lost_capacity": deploy.lost_capacity} | times
    return document


def _build_document(builds: Builds, component: Component) -> Document | None:
    build = max(builds.get(component, ()), default=None)
    return {"version": build.version, "hash": build.digest} if build else None

"""The rate, errors and percentiles of a service, for each value of a field or for each model."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from clearspan_engines.findings.catalogue.requests import MALFORMED_REQUEST
from clearspan_engines.findings.finding import Fault, clip

from ...storage.history.sketch import Sketch, percentiles
from ...storage.history.source import HistorySource
from ...storage.history.summaries import (
    INPUT_PREFIX,
    TOTAL,
    Summary,
    Tallies,
    Tally,
    bounded_keys,
)
from ...storage.history.token_tally import add_token_tallies
from ...tracing.schema import SCHEMA, Document
from .breakdown import path_shares
from .history_queries import changes_in, check_model
from .relays import split_relayed
from .window import Window

_REQUEST_FIELDS = ("model", "client", "server", "status", "code")
_CALL_FIELDS = ("version", "instance", "batch_size", "stage")
FIELDS = (*_REQUEST_FIELDS, "step", *_CALL_FIELDS, f"{INPUT_PREFIX}NAME")
_PERCENTILES = {"p50_ns": 0.5, "p90_ns": 0.9, "p99_ns": 0.99}
_TREND_BINS = 20
_MAX_GROUPS = 1000
_SECOND_NS = 10**9


class _ModelTallies(NamedTuple):
    """The tallies of one model in one summary."""

    summary: Summary
    model: str
    tallies: Tallies


class _GroupMember(NamedTuple):
    part: _ModelTallies
    tally: Tally


def check_field(field: str) -> None:
    """Raise Fault unless statistics can be grouped by this field."""
    if field not in FIELDS and not (field.startswith(INPUT_PREFIX) and field != INPUT_PREFIX):
        message = f"statistics cannot be grouped by `{clip(field, 100)}`"
        raise Fault(MALFORMED_REQUEST(message, f"choose one of {', '.join(FIELDS)}"))


def stats_document(
    history: HistorySource, model: str, field: str, window: Window, *, private: bool
) -> Document:
    """Group the requests in a window, of one model or of all. Raises Fault for an unknown field."""
    check_field(field)
    fields = {TOTAL, "instance", "stage"} if field == "step" else {TOTAL, field}
    summaries = history.summaries(model, *window, only_fields=fields)
    if model and not summaries:
        check_model(history, model)
    first_ns = min((summary.first_ns for summary in summaries), default=window.since_ns)
    last_ns = max((summary.last_ns for summary in summaries), default=window.until_ns)
    span = Window(first_ns, last_ns)
    members = _group(summaries, model, field)
    groups = [_group_document(key, of_key, span) for key, of_key in members.items()]
    if field == "step":
        shares = path_shares(history, summaries, model, window)
        for group in groups:
            group["critical_path_share"] = shares.get(group["key"])
            group["callers"] = _callers(members[group["key"]])
            group["queue_ns"] = _mean_queue_ns(members[group["key"]])
    if field in ("step", "instance"):
        for group in groups:
            group |= _utilization(members[group["key"]], field, span)
    groups.sort(key=_order(field))
    models = {name for s in summaries for name in (s.series.model, *s.counts.calls)}
    return {
        "schema": SCHEMA,
        "model": model or None,
        "by": field,
        **window._asdict(),
        "first_ns": first_ns if summaries else None,
        "last_ns": last_ns if summaries else None,
        "groups": groups,
        "inputs": _input_names(summaries, model),
        "changes": changes_in(history, window, {model, *models} if model else None, private),
        "incomplete": history.gaps,
    }


def overview_document(history: HistorySource, window: Window, *, is_live: bool) -> Document:
    """Build /debug/overview: every model's figures, whether clients call it or other models do."""
    summaries = history.summaries("", *window, only_fields={TOTAL})
    first_ns = min((summary.first_ns for summary in summaries), default=None)
    last_ns = max((summary.last_ns for summary in summaries), default=None)
    span = Window(first_ns or 0, window.shown_end_ns(last_ns or 0, is_live=is_live))
    by_model: dict[str, list[Summary]] = defaultdict(list)
    for summary in summaries:
        for model in {summary.series.model, *summary.counts.calls} - {""}:
            by_model[model].append(summary)
    groups = []
    for model, own in sorted(by_model.items()):
        members = _members_of(model, split_relayed(own)[0])
        direct = sum(member.tally.count for member in members if _is_request(member.part))
        group = _group_document(model, members, span)
        ends_ns = min(s.first_ns for s in own), max(s.last_ns for s in own)
        rate = shown_rate(group["count"], Window(*ends_ns), window, is_live=is_live)
        groups.append(group | {"direct": direct, "rate": rate})
    return {
        "schema": SCHEMA,
        **window._asdict(),
        "first_ns": first_ns,
        "last_ns": last_ns,
        "groups": groups,
        "incomplete": history.gaps,
    }


def shown_rate(count: int, requests: Window, window: Window, *, is_live: bool) -> float:
    """Return the rate from a model's first request to where its charts end."""
    length_ns = window.shown_end_ns(requests.until_ns, is_live=is_live) - requests.since_ns
    return count * _SECOND_NS / max(_SECOND_NS, length_ns)


def totals_document(summaries: Sequence[Summary], model: str) -> Document:
    """Return the count, errors, rate and percentiles of all the calls to a model."""
    members = _members_of(model, split_relayed(summaries)[0])
    first_ns = min((member.part.summary.first_ns for member in members), default=0)
    last_ns = max((member.part.summary.last_ns for member in members), default=0)
    document = _group_document(model, members, Window(first_ns, last_ns))
    cancelled = _group(summaries, model, "status").get("cancelled", [])
    document["cancelled"] = sum(member.tally.count for member in cancelled)
    return document | {"first_ns": first_ns or None, "last_ns": last_ns or None}


def _members_of(model: str, summaries: Sequence[Summary]) -> list[_GroupMember]:
    parts = (part for part in _all_parts(summaries) if part.model == model)
    return [_GroupMember(part, part.tallies[TOTAL][""]) for part in parts]


def _input_names(summaries: Sequence[Summary], model: str) -> list[str]:
    fields = {field for part in _parts(summaries, model, "model") for field in part.tallies}
    return sorted(f.removeprefix(INPUT_PREFIX) for f in fields if f.startswith(INPUT_PREFIX))


def _group(summaries: Sequence[Summary], model: str, field: str) -> dict[str, list[_GroupMember]]:
    parts = _parts(summaries, model, field)
    name_of = _key_namer(parts, field)
    stored_field = TOTAL if field in ("model", "server", "step") else field
    groups: dict[str, list[_GroupMember]] = defaultdict(list)
    for part in parts:
        for key, tally in part.tallies.get(stored_field, {}).items():
            groups[name_of(part, key)].append(_GroupMember(part, tally))
    tallies = {key: [member.tally for member in members] for key, members in groups.items()}
    bounded: dict[str, list[_GroupMember]] = defaultdict(list)
    for key, shown in bounded_keys(field, tallies, _MAX_GROUPS).items():
        bounded[shown] += groups[key]
    return bounded


def _parts(summaries: Sequence[Summary], model: str, field: str) -> list[_ModelTallies]:
    """Choose the tallies that a question is about, so that no request counts twice."""
    direct, relayed = split_relayed(summaries)
    if field == "server":
        direct += relayed
    everything = list(_all_parts(direct))
    if field in _CALL_FIELDS:
        # The server that ran a remote model knows these better than the one that relayed to it.
        relays = {(summary.series.caller, summary.series.model) for summary in relayed}
        everything = [p for p in everything if (p.summary.series.server, p.model) not in relays]
        everything += _all_parts(relayed)
    if not model:
        if field == "step":  # A model with no steps is its own one step.
            return [p for p in everything if not (_is_request(p) and _only_delegates(p))]
        return everything if field in _CALL_FIELDS else list(filter(_is_request, everything))
    own = [part for part in everything if part.model == model]
    steps = [p for p in everything if not _is_request(p) and _is_below(p, model)]
    if field == "step":
        return [part for part in own if not (steps and _only_delegates(part))] + steps
    has_field = field in _REQUEST_FIELDS or any(field in part.tallies for part in own)
    return own if has_field else steps


def _all_parts(summaries: Sequence[Summary]) -> Iterator[_ModelTallies]:
    for summary in summaries:
        yield _ModelTallies(summary, summary.series.model, summary.counts.requests)
        for model, tallies in summary.counts.calls.items():
            yield _ModelTallies(summary, model, tallies)


def _is_request(part: _ModelTallies) -> bool:
    return part.tallies is part.summary.counts.requests


def _is_below(part: _ModelTallies, model: str) -> bool:
    """Say whether a model's calls were made by `model`, at any depth."""
    parents, above = part.summary.counts.parents, [part.model]
    while (parent := parents.get(above[-1])) and parent not in above:
        above.append(parent)
    return model in above[1:] or model == part.summary.series.model


def _only_delegates(part: _ModelTallies) -> bool:
    """Say whether a model ran on no instance of its own, as an ensemble does."""
    return "instance" not in part.tallies


def _key_namer(parts: Sequence[_ModelTallies], field: str) -> Callable[[_ModelTallies, str], str]:
    """Make the function that names a group. An ambiguous key gets its model or its server."""
    if field in ("model", "step"):
        return lambda part, key: part.model
    if field == "server":
        return lambda part, key: part.summary.series.server
    having = [part for part in parts if field in part.tallies]
    if field == "instance" and len({part.summary.series.server for part in having}) > 1:
        return lambda part, key: f"{key} on {part.summary.series.server}"
    if field in _CALL_FIELDS and field != "instance" and len({p.model for p in having}) > 1:
        return lambda part, key: f"{part.model}: {key}"
    return lambda part, key: key


def _group_document(key: str, members: Sequence[_GroupMember], span: Window) -> Document:
    # A bin shorter than a summary's period could be left empty amid steady traffic.
    periods_ns = (part.summary.last_ns - part.summary.first_ns for part, _ in members)
    bin_ns = max(_SECOND_NS, *periods_ns, 0) * 5 // 4
    bin_ns = max(bin_ns, -(-span.length_ns // _TREND_BINS))
    bins: list[list[Tally]] = [[] for _ in range(max(1, -(-span.length_ns // bin_ns)))]
    for part, tally in members:
        middle_ns = (part.summary.first_ns + part.summary.last_ns) // 2
        bins[min(len(bins) - 1, (middle_ns - span.since_ns) // bin_ns)].append(tally)
    tallies = [member.tally for member in members]
    figures = _figures(tallies)
    return {
        "key": key,
        **figures,
        "rate": figures["count"] * _SECOND_NS / max(_SECOND_NS, span.length_ns),
        "mean_ns": sum(tally.total_ns for tally in tallies) // max(1, figures["count"]),
        "busy_ns": sum(tally.busy_ns for tally in tallies),
        **_token_figures(tallies, span),
        "trend": [
            {"start_ns": span.since_ns + index * bin_ns, **_figures(of_bin)}
            for index, of_bin in enumerate(bins)
        ],
    }


def _figures(tallies: Sequence[Tally]) -> Document:
    values = percentiles([tally.sketch for tally in tallies], [*_PERCENTILES.values()])
    return {
        "count": sum([tally.count for tally in tallies]),
        "errors": sum([tally.errors for tally in tallies]),
        **dict(zip(_PERCENTILES, values, strict=True)),
    }


def _token_figures(tallies: Sequence[Tally], span: Window) -> Document:
    """Return a group's field `tokens`, or nothing if no language model took part."""
    tokens = add_token_tallies([tally.tokens for tally in tallies])
    if tokens is None:
        return {}
    figures = {
        "input": tokens.input_tokens,
        "output": tokens.output_tokens,
        "cached": tokens.cached_tokens,
        "output_rate": tokens.output_tokens * _SECOND_NS / max(_SECOND_NS, span.length_ns),
        "first_token": _percentiles_of(tokens.first_token),
        "per_token": _percentiles_of(tokens.per_token),
    }
    return {"tokens": figures}


def _percentiles_of(sketch: Sketch | None) -> Document | None:
    if sketch is None:
        return None
    return dict(zip(_PERCENTILES, percentiles([sketch], [*_PERCENTILES.values()]), strict=True))


def _callers(members: Sequence[_GroupMember]) -> list[str]:
    return sorted({part.summary.counts.parents.get(part.model, "") for part, _ in members} - {""})


def _mean_queue_ns(members: Sequence[_GroupMember]) -> int | None:
    waits = [part.tallies["stage"]["queue"] for part, _ in members if "stage" in part.tallies]
    count = sum(tally.count for tally in waits)
    return sum(tally.total_ns for tally in waits) // count if count else None


def _utilization(members: Sequence[_GroupMember], field: str, span: Window) -> Document:
    """Say how many instances a group had, and for what share of the time they were busy."""
    # Each instance counts from its server's first request to its last, since servers come and go.
    lives: dict[tuple[str, str], Window] = {}
    for part, _ in members:
        summary = part.summary
        for instance in part.tallies.get("instance", ()) if field == "step" else ("",):
            known = lives.get((summary.series.server, instance), Window(summary.first_ns, 0))
            life = Window(known.since_ns, max(known.until_ns, summary.last_ns))
            lives[summary.series.server, instance] = life
    if len({server for server, _ in lives}) == 1:
        lives = dict.fromkeys(lives, span)
    available_ns = sum(max(_SECOND_NS, life.length_ns) for life in lives.values())
    busy_ns = sum(member.tally.busy_ns for member in members)
    return {"instances": len(lives), "busy": min(1.0, busy_ns / available_ns) if lives else None}


def _order(field: str) -> Callable[[Document], tuple[float, str]]:
    if field == "step":
        return lambda group: (-(group["critical_path_share"] or 0), group["key"])
    if field in ("version", "batch_size", "instance", "server"):
        return lambda group: (0, _with_padded_number(group["key"]))
    return lambda group: (-group["count"], group["key"])


def _with_padded_number(key: str) -> str:
    stem = key.rstrip("0123456789")
    return stem + key[len(stem) :].zfill(20)

"""Finds one instance or one server that is slower than its twins, which run the same build."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from .... import wording
from ..change_points import regimes
from ..epochs import of_serving_build
from ..shifts import MIN_GROUP
from ..sizes import Slowdown, slower_for_size, times_for_size
from ..traffic import Calls, is_remote, mean, pick, since
from . import evidence
from .base import MILLISECOND_NS, Cause, Inquiry, is_material

_FACTOR = 1.5
_MIN_EXCESS_NS = 2 * MILLISECOND_NS
_MAX_EXAMINED = 3
_MIN_SHARE = 0.3  # A request that meets the straggler must lose this much of its usual time.
_TURN_NS = 60 * 10**9


class _Straggler(NamedTuple):
    name: str
    calls: Calls
    everyone: Calls  # These are all the calls over the same time.
    slowdown: Slowdown
    has_onset: bool


def find_slow_servers(inquiry: Inquiry) -> Iterator[Cause]:
    for model, calls in inquiry.unexplained():
        calls = of_serving_build(inquiry.traffic.in_window(calls))
        # The instances of a remote model are the servers that it is sent to.
        field = "instance" if is_remote(calls) else "server"
        for found in _stragglers(calls, field, "service_ns", _idle_servers(inquiry, calls)):
            message = f"server {found.name} runs `{model}` in "
            message += evidence.took(found.slowdown.shift, "of the other servers")
            hint = f"take {found.name} out of rotation, and look at its CPU, GPU and neighbours"
            cause = _cause(inquiry, Cause("server", model, message, hint, calls, calls), found)
            cause.context["server"] = found.name
            yield cause


def find_slow_instances(inquiry: Inquiry) -> Iterator[Cause]:
    for model, calls in inquiry.unexplained():
        calls = of_serving_build(inquiry.traffic.in_window(calls))
        servers = dict.fromkeys(calls.server[len(calls) * 2 // 3 :])
        for server in servers:
            for found in _stragglers(pick(calls, calls.server == server), "instance", "work_ns"):
                where = f" on {server}" if len(servers) > 1 else ""
                message = f"instance {found.name} of `{model}`{where} takes "
                message += evidence.took(found.slowdown.shift, "of its twins")
                hint = f"look at the device and the state of {found.name}; a reload restarts it"
                cause = _cause(
                    inquiry, Cause("instance", model, message, hint, calls, calls), found
                )
                cause.context |= {"instance": found.name, "server": server}
                yield cause


def _idle_servers(inquiry: Inquiry, calls: Calls) -> set[str]:
    """Name the servers that had calls a moment ago, and were up when the latest one started.

    Traffic may go to the servers in turn. A server that another has replaced is not among these.
    """
    started_ns = {c.server: c.wall_ns for c in inquiry.changes if c.kind == "server_start"}
    recent = since(calls, calls.wall_ns[-1] - _TURN_NS)
    last_ns = dict(zip(recent.server, recent.wall_ns, strict=True))
    latest_start_ns = started_ns.get(calls.server[-1], calls.wall_ns[-1])
    return {server for server, wall_ns in last_ns.items() if wall_ns > latest_start_ns}


def _stragglers(
    calls: Calls, field: str, column: str, idle: Collection[str] = ()
) -> Iterator[_Straggler]:
    """Compare the slowest few of those that still serve with the rest, at about the same time."""
    names = sorted({*calls[field][len(calls) // 2 :], *idle} & {*calls[field]})
    if len(names) < 2:
        return
    times_ns = times_for_size(calls, column)
    rows = {name: np.flatnonzero(calls[field] == name) for name in names}
    present = {name: own[regimes(times_ns[own])[-1]] for name, own in rows.items()}
    ranked = sorted(names, key=lambda name: -times_ns[present[name]].mean())
    # The faster half is the standard, so that two slow twins do not excuse each other.
    faster = ranked[len(ranked) // 2 + len(ranked) % 2 :]
    of_faster = pick(calls, np.isin(calls[field], faster))
    for name in ranked[: min(_MAX_EXAMINED, len(ranked) - len(faster))]:
        own = pick(calls, present[name])
        twins = since(of_faster, own.wall_ns[0])
        if len(twins) < MIN_GROUP or twins.wall_ns[0] > own.wall_ns[-1]:
            if not {name, *faster} <= {*idle}:
                continue
            twins = since(of_faster, own.wall_ns[0] - _TURN_NS)
        slowdown = slower_for_size(twins, own, column, _FACTOR, _MIN_EXCESS_NS, may_be_few=True)
        if slowdown and is_material(slowdown.excess_ns * _on_path(own), twins, _MIN_SHARE):
            has_onset = len(present[name]) < len(rows[name])
            yield _Straggler(name, own, since(calls, own.wall_ns[0]), slowdown, has_onset)


def _on_path(calls: Calls) -> float:
    return min(1.0, mean(calls, calls.path_ns) / max(1, mean(calls, calls.own_ns)))


def _cause(inquiry: Inquiry, cause: Cause, found: _Straggler) -> Cause:
    share = found.calls.weight.sum() / found.everyone.weight.sum()
    shift = found.slowdown.shift
    cause.during, cause.examples = found.everyone, found.slowdown.affected
    cause.size_ns = share * found.slowdown.excess_ns * _on_path(found.calls)
    cause.has_onset = found.has_onset
    cause.evidence += [
        f"it ran {wording.percent(share)} of the calls; the comparison is for inputs of like size",
        *evidence.hottest_line(inquiry, found.slowdown.affected),
    ]
    cause.context = {
        "usual_ns": round(shift.before),
        "slow_ns": round(shift.after),
        "percentile": round(100 * shift.percentile),
    }
    return cause

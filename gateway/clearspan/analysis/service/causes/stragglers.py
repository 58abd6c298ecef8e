"""Finds one instance or one server that is slower than its twins, which run the same build."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .... import wording
from ..change_points import regimes
from ..epochs import of_serving_build
from ..shifts import MIN_GROUP
from ..sizes import Slowdown, expected_ns, slower_for_size
from ..traffic import Calls, is_remote, mean, pick, since
from . import evidence
from .base import MILLISECOND_NS, Case, Cause, matters

_FACTOR = 1.5
_MIN_EXCESS_NS = 2 * MILLISECOND_NS
_MAX_EXAMINED = 3


class _Straggler(NamedTuple):
    name: str
    calls: Calls
    everyone: Calls  # These are all the calls over the same time.
    slowdown: Slowdown
    has_onset: bool


def find_slow_servers(case: Case) -> Iterator[Cause]:
    for model, calls in case.unexplained():
        calls = of_serving_build(case.traffic.in_window(calls))
        # The instances of a remote model are the servers that it is sent to.
        field = "instance" if is_remote(calls) else "server"
        for found in _stragglers(calls, field, "service_ns"):
            message = f"server {found.name} runs `{model}` in "
            message += evidence.took(found.slowdown.shift, "of the other servers")
            hint = f"take {found.name} out of rotation, and look at its CPU, GPU and neighbours"
            cause = _cause(case, Cause("server", model, message, hint, calls, calls), found)
            cause.context["server"] = found.name
            yield cause


def find_slow_instances(case: Case) -> Iterator[Cause]:
    for model, calls in case.unexplained():
        calls = of_serving_build(case.traffic.in_window(calls))
        servers = dict.fromkeys(calls.server[len(calls) * 2 // 3 :])
        for server in servers:
            for found in _stragglers(pick(calls, calls.server == server), "instance", "work_ns"):
                where = f" on {server}" if len(servers) > 1 else ""
                message = f"instance {found.name} of `{model}`{where} takes "
                message += evidence.took(found.slowdown.shift, "of its twins")
                hint = f"look at the device and the state of {found.name}; a reload restarts it"
                cause = _cause(case, Cause("instance", model, message, hint, calls, calls), found)
                cause.context |= {"instance": found.name, "server": server}
                yield cause


def _stragglers(calls: Calls, field: str, column: str) -> Iterator[_Straggler]:
    """Compare the slowest few of those that still serve with the rest, over the same time."""
    names = dict.fromkeys(calls[field][len(calls) * 2 // 3 :])
    if len(names) < 2:
        return
    ratios = calls[column] / expected_ns(calls, calls, column)
    rows = {name: np.flatnonzero(calls[field] == name) for name in names}
    present = {name: own[regimes(1e6 * ratios[own])[-1]] for name, own in rows.items()}
    ranked = sorted(names, key=lambda name: -ratios[present[name]].mean())
    # The faster half is the standard, so that two slow twins do not excuse each other.
    faster = ranked[len(ranked) // 2 + len(ranked) % 2 :]
    is_twin = np.isin(calls[field], faster)
    for name in ranked[: min(_MAX_EXAMINED, len(ranked) - len(faster))]:
        own = pick(calls, present[name])
        twins = since(pick(calls, is_twin), own.wall_ns[0])
        if len(twins) < MIN_GROUP or twins.wall_ns[0] > own.wall_ns[-1]:
            continue
        if slowdown := slower_for_size(twins, own, column, _FACTOR, _MIN_EXCESS_NS):
            has_onset = len(present[name]) < len(rows[name])
            found = _Straggler(name, own, since(calls, own.wall_ns[0]), slowdown, has_onset)
            if matters(slowdown.excess_ns * _on_path(own) / 3, twins):
                yield found


def _on_path(calls: Calls) -> float:
    return min(1.0, mean(calls, calls.path_ns) / max(1, mean(calls, calls.own_ns)))


def _cause(case: Case, cause: Cause, found: _Straggler) -> Cause:
    share = found.calls.weight.sum() / found.everyone.weight.sum()
    shift = found.slowdown.shift
    cause.during, cause.examples = found.everyone, found.slowdown.affected
    cause.size_ns = share * found.slowdown.excess_ns * _on_path(found.calls)
    cause.has_onset = found.has_onset
    cause.evidence += [
        f"it ran {wording.percent(share)} of the calls; the comparison is for inputs of like size",
        *evidence.hottest_line(case, found.slowdown.affected),
    ]
    cause.context = {
        "usual_ns": round(shift.before),
        "slow_ns": round(shift.after),
        "percentile": round(100 * shift.percentile),
    }
    return cause

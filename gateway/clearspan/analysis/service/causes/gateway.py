"""Finds a gateway whose one core, and not any model, limits throughput."""

from collections.abc import Iterator
from statistics import mode
from typing import Any

import numpy as np

from .... import wording
from ..traffic import SATURATED, Calls, mean, pick, rate, since, utilization
from .base import Cause, Inquiry, is_sustained, latest_run, slowest_half

_BUSY_PERCENT = 85
_MIN_REQUESTS = 30
_LARGER_REQUESTS = "send fewer and larger requests, with binary tensors and not JSON"
# For each process that can be the busiest, this has its core in words, and what would help.
_ADVICE = {
    "": (
        "its one core",
        "if the machine has cores to spare, start the server with `--frontends 2`; otherwise add "
        f"replicas, or {_LARGER_REQUESTS}",
    ),
    "frontend": (
        "one of its front ends",
        "raise --frontends, and have the clients open at least as many connections, since each "
        f"stays with one front end; or {_LARGER_REQUESTS}",
    ),
    "scheduler": (
        "its scheduler",
        "more front ends will not help; add replicas, or send fewer and larger requests",
    ),
}


def find_busy_gateway(inquiry: Inquiry) -> Iterator[Cause]:
    requests = inquiry.traffic.in_window(inquiry.traffic.requests)
    for server in dict.fromkeys(requests.server[len(requests) * 9 // 10 :]):
        own = pick(requests, requests.server == server)
        if len(own) < _MIN_REQUESTS:
            continue
        run = latest_run(own, _percents(own) >= _BUSY_PERCENT)
        if len(run) < _MIN_REQUESTS or not is_sustained(run):
            continue
        tables = (
            pick(calls, calls.server == server) for calls in inquiry.traffic.succeeded.values()
        )
        meanwhile = [since(calls, run.wall_ns[0]) for calls in tables]
        busiest = max(utilization(calls) for calls in meanwhile if len(calls))
        if busiest >= SATURATED:
            continue
        share = mean(run, _percents(run)) / 100
        model, name = (
            inquiry.traffic.model,
            f" of {server}" if len(set(requests.server)) > 1 else "",
        )
        process = mode(sample.busiest_process for sample in run.sample)
        core, hint = _ADVICE.get(process, _ADVICE[""])
        message = (
            f"the gateway{name} limits throughput: {core} is busy {wording.percent(share)} "
            f"of the time, and no model of `{model}` more than {wording.percent(busiest)}"
        )
        cause = Cause("saturation", model, message, hint, run, slowest_half(run, run.request_ns))
        worked_ns = sum(calls.weight @ (calls.work_ns * calls.calls) for calls in meanwhile)
        cause.size_ns = max(0, mean(run, run.request_ns) - worked_ns / run.weight.sum())
        cause.has_onset = len(run) < len(own) * 0.9
        cause.evidence += [
            f"`{model}` gets {wording.rate(rate(run))} requests a second from it",
            "clients wait longer than traces show, since a request is timed from when it is read",
        ]
        cause.context = {"limit": "gateway", "busy": share, "server": server, "rate": rate(run)}
        cause.context["process"] = process or "gateway"
        cause.also_explains = list(inquiry.traffic.succeeded)
        yield cause
        return


def _percents(calls: Calls) -> Any:
    return np.array([sample.gateway_percent for sample in calls.sample])

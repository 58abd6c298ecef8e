"""Derives each model's rates, and each request's state, from /debug/running."""

from collections.abc import Iterable

from ..tracing.schema import Document

_COUNTERS = ("successes", "failures", "success_ns", "queue_ns")


def rates_between(earlier: Document, later: Document) -> list[Document]:
    """Compute each model's rates from two readings of /debug/running.

    Each server has rows of its own. The times are means over the requests that succeeded.
    """
    before = {server.get("id"): server for server in servers_of(earlier)}
    return [
        rate | {"server": server.get("server", "")}
        for server in servers_of(later)
        for rate in _server_rates(before.get(server.get("id"), server), server)
    ]


def busiest_first(rates: Iterable[Document]) -> list[Document]:
    """Sort models' rates by the requests in progress, and then by the requests per second."""
    return sorted(rates, key=lambda rate: (-rate["running"], -(rate["requests_per_s"] or 0)))


def servers_of(running: Document) -> list[Document]:
    """List each server's counters. A server of release 0.1.0 gives only its own, not a list."""
    return list(running.get("servers", [running]))


def _server_rates(earlier: Document, later: Document) -> list[Document]:
    secs = (later["clock_ns"] - earlier["clock_ns"]) / 1e9
    before = {(model["model"], model["version"]): model for model in earlier["models"]}
    rates = []
    for model in later["models"]:
        old = before.get((model["model"], model["version"]), {})
        gains = {key: model[key] - old.get(key, 0) for key in _COUNTERS}
        if min(gains.values()) < 0:  # The model was loaded again, and counts from zero.
            gains = {key: model[key] for key in _COUNTERS}
        done = gains["successes"]
        rates.append(
            {key: model[key] for key in ("model", "version", "running", "queued")}
            | {
                "requests_per_s": (done + gains["failures"]) / secs if secs > 0 else None,
                "failures_per_s": gains["failures"] / secs if secs > 0 else None,
                "mean_ns": gains["success_ns"] // done if done else None,
                "mean_queue_ns": gains["queue_ns"] // done if done else None,
            }
        )
    return rates


def state_without_steps(request: Document) -> str:
    if request["kind"] == "load":
        return "loading"
    if request.get("cold_start"):  # A server of an earlier release does not send this.
        return "cold"
    return "replying" if request["responses"] else "receiving"

"""Repeated cold starts are a cause. One load on each server, or a cured habit, is none."""

import random

from clearspan.tracing.changes import Change
from clearspan.tracing.cold_starts import ColdStart
from harness.simulated_service import SECOND_NS, Request, SimulatedHistory, Stage, simulate

LOAD_NS = 2 * SECOND_NS


def diagnose(bursts, reason="idle"):
    """Each burst has a start, a server, a number of requests, and whether its first is cold."""
    rng, records, changes = random.Random(0), [], []
    for start, server, count, is_cold in bursts:
        requests = [Request(start + 0.1 * n, server=server) for n in range(count)]
        records += (burst := simulate(rng, requests, Stage("rank", lambda r, _: 0.005)))
        if is_cold:
            first = burst[0]
            load = Change("load", first.wall_ns, server, "rank", "1", "hash1", span_id=str(start))
            changes.append(load)
            first.wall_ns, first.start_ns = first.wall_ns - LOAD_NS, first.start_ns - LOAD_NS
            cold_start = ColdStart("rank", reason)
            cold_start.add_wait([first], first.start_ns)
            cold_start.end(first.start_ns + LOAD_NS, load.span_id)
    return SimulatedHistory(records, changes).diagnose("rank")


def test_a_model_that_is_evicted_between_bursts_is_named_and_the_gateway_is_not():
    diagnosis = diagnose([(10 + 60 * n, "a", 12, True) for n in range(5)], "evicted")

    (cause,) = diagnosis["causes"]
    assert (cause["kind"], cause["context"]) == ("cold_starts", {"loads": 5, "reason": "evicted"})
    assert "--max-model-memory-bytes" in cause["hint"]
    assert diagnosis["time"][0]["stage"] == "cold_start"


def test_the_first_load_on_each_server_is_no_cause():
    bursts = [(10 + 60 * n, f"server{n}", 12, True) for n in range(5)]

    assert diagnose(bursts)["verdict"] == "healthy"


def test_cold_starts_that_have_stopped_are_no_cause():
    bursts = [(10 + 60 * n, "a", 12, n < 4) for n in range(12)]

    assert diagnose(bursts)["verdict"] == "healthy"


def test_rare_cold_starts_in_much_traffic_are_no_cause():
    bursts = [(10 + 400 * n, "a", 1500, True) for n in range(4)]

    assert diagnose(bursts)["verdict"] == "healthy"

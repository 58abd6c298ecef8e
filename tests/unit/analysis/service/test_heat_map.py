"""The heat map's grid, and the comparison of a region of it with the rest."""

import random

import numpy as np
import pytest

from clearspan.analysis.service.heat_map import heat_map_document
from clearspan.analysis.service.selection import Region, selection_document
from clearspan.analysis.service.stats import overview_document
from clearspan.analysis.service.window import window_of
from clearspan.storage.history.source import HistorySource
from harness.recorded_service import RecordedService
from harness.simulated_service import (
    EPOCH_NS,
    SECOND_NS,
    Request,
    SimulatedHistory,
    Stage,
    arrivals,
    simulate,
)

MS = 10**6


def heat_map(history, model):
    return heat_map_document(
        history.source(), model, history.window(10**6), private=True, is_live=False
    )


def select(history, model, **region):
    return selection_document(history.source(), model, history.window(3600), Region(**region))


def shared(document):
    return {(each["field"], each["name"]): each["value"] for each in document["shared"]}


@pytest.mark.parametrize("seed", range(12))
def test_every_request_and_failure_is_in_the_grid_once(seed):
    rng = random.Random(seed)
    secs, mean = 10 ** rng.uniform(0, 5.5), 10 ** rng.uniform(-5, 1)
    stage = Stage(
        "m", lambda r, _: mean, 64, fails=lambda r: rng.random() < 0.1, noise=rng.uniform(0, 2)
    )
    requests = [Request(0), *arrivals(rng, 0, secs, rng.choice([5, 600]) / secs)]
    records = simulate(rng, requests, stage, model=rng.choice([None, "outer"]))

    document = heat_map(SimulatedHistory(records, period_secs=rng.choice([1, 60, 21_600])), "m")

    counts, times, latencies = (
        document[key] for key in ("counts", "time_edges_ns", "latency_edges_ns")
    )
    assert np.sum(counts) == pytest.approx(len(records), rel=0.02)
    assert np.sum(document["errors"]) == pytest.approx(sum(bool(r.error) for r in records), abs=0.2)
    assert np.shape(counts) == (len(times) - 1, len(latencies) - 1)
    assert 30 <= len(counts) <= 121 and len(counts[0]) <= 40
    assert times == sorted(set(times)) and latencies == sorted(set(latencies))


def test_a_sparse_period_is_drawn_at_its_requests_own_times():
    rng = random.Random(0)
    records = simulate(rng, [Request(1.5), Request(55.5)], Stage("m", lambda r, _: 0.01))

    document = heat_map(SimulatedHistory(records, period_secs=60), "m")

    columns = np.flatnonzero(np.sum(document["counts"], axis=1))
    assert [(document["time_edges_ns"][c] - EPOCH_NS) // SECOND_NS for c in columns] == [1, 55]


def test_a_region_after_a_deploy_shares_the_version_and_shows_where_its_time_went():
    rng = random.Random(0)
    slow = Stage(
        "rank", lambda r, _: 0.002 if r.at < 30 else 0.04, 8, lambda r: "1" if r.at < 30 else "2"
    )
    requests = arrivals(rng, 0, 60, 20, client=lambda at: rng.choice("abc"))
    records = simulate(rng, requests, Stage("parse", lambda r, _: 0.001), slow, model="search")

    document = select(SimulatedHistory(records), "search", min_duration_ns=20 * MS)

    assert shared(document) == {("version", "rank"): "2"}
    expected = {r.span_id for r in records if r.end_ns - r.start_ns >= 20 * MS}
    assert (document["exact"], document["selected"]["count"]) == (True, len(expected))
    assert document["others"]["count"] == len(records) - len(expected)
    assert {request["span_id"] for request in document["requests"]} < expected
    top = document["selected"]["time"][0]
    assert (top["model"], top["stage"]) == ("rank", "execute")


def test_large_inputs_are_told_by_a_threshold_and_their_client_by_name():
    rng = random.Random(0)
    requests = arrivals(rng, 0, 60, 20, length=lambda at: rng.randrange(1, 100), client="web")
    requests += arrivals(rng, 0, 60, 2, length=lambda at: rng.randrange(2048, 4000), client="bulk")
    stage = Stage("m", lambda r, _: 0.001 + r.length / 20_000, 8)

    found = shared(
        select(SimulatedHistory(simulate(rng, requests, stage)), "m", min_duration_ns=60 * MS)
    )

    assert found.pop(("client", None)) == "bulk"
    assert found.pop(("input", "X")).endswith("KiB or more")
    assert found == {}


@pytest.mark.parametrize("seed", range(10))
def test_a_region_of_healthy_traffic_shares_nothing(seed):
    rng = random.Random(seed)
    fields = {"length": lambda at: rng.randrange(1, 50), "client": lambda at: rng.choice("abcde")}
    records = simulate(rng, arrivals(rng, 0, 60, 10, **fields), Stage("m", lambda r, _: 0.01, 8))
    history = SimulatedHistory(records)

    for region in ({"min_duration_ns": 12 * MS}, {"from_ns": EPOCH_NS + 50 * SECOND_NS}):
        document = select(history, "m", **region)
        assert document["selected"]["count"] > 20 and document["shared"] == []


def test_failures_can_be_selected():
    rng = random.Random(0)
    requests = arrivals(rng, 0, 60, 10, length=lambda at: rng.choice([0, 4, 8, 16]))
    records = simulate(rng, requests, Stage("m", lambda r, _: 0.01, fails=lambda r: not r.length))

    document = select(SimulatedHistory(records), "m", failed=True)

    assert shared(document) == {("code", None): "execute_raised", ("input", "X"): "[1,0]"}


def test_an_outlier_that_the_sample_missed_has_a_cell_and_is_found_in_the_traces(tmp_path):
    rng, recorded = random.Random(0), RecordedService(tmp_path, 10)
    stage = Stage("m", lambda r, _: 0.9 if r.client else 0.001, 64, noise=0, hiccups=0)
    outlier, *rest = simulate(rng, [Request(2, client="rare"), *arrivals(rng, 0, 5, 400)], stage)
    outlier.span_id = "f" * 16  # The sample holds the lowest IDs.
    recorded.add([outlier, *rest])
    source, window = HistorySource(tmp_path), window_of(None, None)

    grid = heat_map_document(source, "m", window, private=True, is_live=False)
    document = selection_document(source, "m", window, Region(min_duration_ns=500 * MS))

    row = grid["latency_edges_ns"].index(500 * MS)
    assert np.array(grid["counts"])[:, row:].sum() == pytest.approx(1, abs=0.01)
    assert [request["span_id"] for request in document["requests"]] == [outlier.span_id]
    assert not document["exact"]


def test_on_a_running_server_the_silence_since_the_last_request_counts(tmp_path):
    rng, recorded = random.Random(0), RecordedService(tmp_path, 1000)
    recorded.add(simulate(rng, arrivals(rng, 0, 100, 5), Stage("m", lambda r, _: 0.001)))
    source, window = HistorySource(tmp_path), window_of(None, None)

    grid = heat_map_document(source, "m", window, private=True, is_live=True)
    (group,) = overview_document(source, window, is_live=True)["groups"]

    assert [grid["requests"]["rate"], group["rate"]] == pytest.approx([0.5, 0.5], rel=0.2)
    assert not np.any(grid["counts"][len(grid["counts"]) // 5 :])
    assert not any(stretch["count"] for stretch in group["trend"][4:])


def test_the_overview_counts_both_a_models_own_requests_and_its_calls_as_a_step():
    rng, stage = random.Random(0), Stage("step", lambda r, _: 0.001)
    inner, direct = arrivals(rng, 0, 60, 5), arrivals(rng, 40, 60, 5)
    history = SimulatedHistory(
        simulate(rng, inner, stage, model="outer") + simulate(rng, direct, stage)
    )

    outer, step = overview_document(history.source(), history.window(3600), is_live=False)["groups"]

    assert (outer["count"], outer["direct"]) == (len(inner), len(inner))
    assert (step["count"], step["direct"]) == (len(inner) + len(direct), len(direct))
    assert [each["start_ns"] for each in outer["trend"]] == [
        each["start_ns"] for each in step["trend"]
    ]

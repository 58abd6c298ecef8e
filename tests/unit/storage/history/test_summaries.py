"""Summaries count exactly, keep percentiles within 1%, and stay small whatever clients send."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clearspan.storage.history.collector import SAMPLE_SIZE, Collector
from clearspan.storage.history.rows import summary_in, summary_row
from clearspan.storage.history.samples import sample_of
from clearspan.storage.history.sketch import bins_of, merge_sketches, percentiles, sketch_of
from clearspan.storage.history.summaries import MAX_INPUT_FIELDS, MAX_KEYS, OTHER, merge_summaries
from clearspan.tracing.folding import fold_children
from harness.simulated_service import Request, Stage, arrivals, simulate, summarize

QUICK = Stage("quick", lambda request, _: 0.001)


def records_of(count, stage=QUICK, **fields):
    requests = [
        Request(n / 100, **{name: value(n) for name, value in fields.items()}) for n in range(count)
    ]
    return simulate(random.Random(0), requests, stage)


def collected(records, is_model=lambda name: True):
    collector = Collector("a:8000", is_model)
    collector.add(records)
    return [summary_in(summary_row(summary)) for summary in collector.summaries()]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.lists(st.integers(1000, 2**62), min_size=1), min_size=1, max_size=5))
def test_merged_sketches_give_percentiles_within_one_percent(parts):
    arrays = [np.array(part, np.int64) for part in parts]
    merged = merge_sketches([sketch_of(bins_of(each), np.ones_like(each)) for each in arrays])

    shares = [0.5, 0.9, 0.99]
    exact = np.quantile(np.concatenate(arrays), shares, method="inverted_cdf")
    assert percentiles([merged], shares) == pytest.approx(exact, rel=0.0101)


def test_merging_periods_gives_what_one_long_period_would():
    rng = random.Random(0)
    fields = {"client": lambda at: rng.choice("abc"), "length": lambda at: rng.randrange(1, 9)}
    first = Stage("first", lambda r, _: 0.001, fails=lambda r: r.length == 3)
    records = simulate(rng, arrivals(rng, 0, 20, 100, **fields), first, QUICK, model="both")

    assert merge_summaries(summarize(records), SAMPLE_SIZE, SAMPLE_SIZE) == collected(records)[0]


def test_the_sample_is_of_the_lowest_ids_and_failures_have_their_own():
    records = records_of(3000, Stage("quick", lambda r, _: 0.001, fails=lambda r: r.at < 0.05))

    (summary,) = collected(records)

    succeeded, failed = summary.samples.succeeded, summary.samples.failed
    lowest = sorted(record.span_id for record in records if not record.error)[:SAMPLE_SIZE]
    assert [sample.span_id for sample in succeeded.samples()] == lowest
    assert (succeeded.population, failed.population, len(failed.samples())) == (2995, 5, 5)


def test_many_clients_and_shapes_are_bounded_and_still_counted():
    records = records_of(1000, client=lambda n: f"c{n % 500}", length=lambda n: n + 1)

    tallies = collected(records)[0].counts.requests

    assert len(tallies["client"]) == MAX_KEYS and OTHER in tallies["client"]
    assert tallies["input:X"]["1-2 KiB"].count == 256
    for field in ("client", "input:X"):
        assert sum(tally.count for tally in tallies[field].values()) == 1000


def test_clients_that_claim_to_be_gateways_make_a_bounded_number_of_summaries():
    records = records_of(1000)
    for number, record in enumerate(records):
        record.caller = f"gateway-{number}"

    summaries = collected(records)

    assert len(summaries) < 100
    assert sum(summary.counts.requests[""][""].count for summary in summaries) == 1000


def test_whatever_a_refused_request_names_can_be_stored():
    records = records_of(100, client=lambda n: "\ud800" * 1000)
    for number, record in enumerate(records):
        record.steps[0].inputs = ((f"\udfff{number}", "FP32", (0, 10**30), 0),)
        if number % 2:
            record.model, record.steps = f"typo{number}", []

    summaries = {s.series.model: s.counts.requests for s in collected(records, lambda name: False)}

    assert {model: tallies[""][""].count for model, tallies in summaries.items()} == {
        "quick": 50,
        "": 50,
    }
    assert sum(field.startswith("input:") for field in summaries["quick"]) == MAX_INPUT_FIELDS


def test_repeats_that_a_trace_folds_away_still_count():
    rng = random.Random(0)
    each = Stage("each", lambda request, _: 0.01, noise=0, hiccups=0)
    (record,) = simulate(rng, [Request(0)], *[each] * 100, model="stream")
    whole = sample_of(record).steps[1]
    fold_children(record.steps[0])

    (summary,) = collected([record])

    assert len(record.steps[0].children) < 10
    assert summary.counts.calls["each"][""][""].count == 100
    assert summary.counts.calls["each"][""][""].busy_ns == pytest.approx(10**9, rel=0.02)
    folded = sample_of(record).steps[1]
    assert (folded.calls, folded.work_ns) == (100, pytest.approx(whole.work_ns, rel=0.02))


@pytest.mark.parametrize("seed", range(20))
def test_the_steps_shares_of_the_critical_path_add_up_to_the_whole(seed):
    rng = random.Random(seed)
    (record,) = simulate(rng, [Request(0)], Stage("last", lambda r, _: 0.1), model="top")
    top = record.steps[0]
    for name in rng.choices("abc", k=8):
        stage = Stage(name, lambda r, _: rng.uniform(0, 0.08))
        (other,) = simulate(rng, [Request(rng.uniform(0, 0.1))], stage)
        parent = rng.choice([top, *top.children])
        parent.children = [*(parent.children or ()), *other.steps]

    steps = sample_of(record).steps

    assert sum(step.path_ns for step in steps) == top.end_ns - top.start_ns
    assert all(step.path_ns >= 0 for step in steps)

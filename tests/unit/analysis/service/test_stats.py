"""`stats` counts each request once, under the right key."""

import random
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from clearspan.analysis.service.changes import change_documents
from clearspan.analysis.service.stats import stats_document
from clearspan.analysis.service.window import window_of
from clearspan.render.terminal.stats import render_stats
from clearspan.tracing.changes import Change
from clearspan_engines.findings.finding import Fault
from harness.simulated_service import EPOCH_NS, SimulatedHistory, Stage, arrivals, simulate

RNG = random.Random(0)
SEARCHES = simulate(
    RNG,
    arrivals(RNG, 0, 60, 20, client=lambda at: RNG.choice(("shop", "")), length=lambda at: 8),
    Stage("tokenize", lambda request, _: 0.002),
    Stage(
        "rank", lambda r, _: 0.01 if r.at < 30 else 0.03, 2, lambda r: "1" if r.at < 30 else "10"
    ),
    model="search",
)
DIRECT = simulate(
    RNG,
    arrivals(RNG, 0, 60, 2, client="lab", length=3),
    Stage("rank", lambda request, _: 0.01, fails=lambda request: request.at > 50),
)
HISTORY = SimulatedHistory(SEARCHES + DIRECT, [Change("load", EPOCH_NS, "a:8000", "rank")])
FAILED = sum(bool(record.error) for record in DIRECT)


def counts(by, model="", history=HISTORY):
    return {key: group["count"] for key, group in history.stats(by, model).items()}


def test_by_default_only_clients_requests_count():
    groups = HISTORY.stats("model")

    assert counts("model") == {"search": len(SEARCHES), "rank": len(DIRECT)}
    assert (groups["search"]["errors"], groups["rank"]["errors"]) == (0, FAILED)
    took = [record.end_ns - record.start_ns for record in SEARCHES]
    for share in (50, 90, 99):
        exact = np.percentile(took, share, method="inverted_cdf")
        assert groups["search"][f"p{share}_ns"] == pytest.approx(exact, rel=0.0101)
    assert groups["search"]["rate"] == pytest.approx(20, rel=0.1)


def test_a_named_model_counts_every_call_to_it():
    assert counts("model", "rank") == {"rank": len(SEARCHES) + len(DIRECT)}
    assert counts("client", "rank") == Counter(record.client for record in SEARCHES + DIRECT)
    assert counts("input:X", "rank") == {"[1,8]": len(SEARCHES), "[1,3]": len(DIRECT)}
    assert list(counts("version", "rank")) == ["1", "10"]


def test_outcomes_and_codes():
    everything = len(SEARCHES) + len(DIRECT)

    assert counts("status") == {"ok": everything - FAILED, "error": FAILED}
    assert counts("code") == {"": everything - FAILED, "execute_raised": FAILED}


def test_an_ensemble_lends_its_steps_instances_and_batches():
    assert list(counts("instance", "search")) == ["rank_0_0", "rank_0_1", "tokenize_0_0"]
    assert counts("batch_size", "search") == {
        "rank: 1": len(SEARCHES),
        "tokenize: 1": len(SEARCHES),
    }


def test_steps_have_their_share_of_the_critical_path_and_their_load():
    rank, tokenize = HISTORY.stats("step", "search").values()

    assert (rank["key"], rank["instances"], tokenize["instances"]) == ("rank", 2, 1)
    assert rank["critical_path_share"] == pytest.approx(0.88, abs=0.03)
    assert rank["busy"] == pytest.approx(20 * 0.02 / 2, rel=0.1)
    assert set(counts("step")) == {"rank", "tokenize"}


def test_an_inner_ensemble_has_the_steps_below_it():
    rng = random.Random(0)
    stages = [Stage(name, lambda request, _: 0.001) for name in ("a", "b", "beside")]
    records = simulate(rng, arrivals(rng, 0, 5, 10), *stages, model="outer")
    for record in records:
        (outer,) = record.steps
        *inner, beside = outer.children
        outer.children = [replace(outer, model="inner", children=inner), beside]

    assert counts("step", "inner", SimulatedHistory(records)) == dict.fromkeys("ab", len(records))


def test_a_rollback_is_a_deploy_and_versions_loaded_together_are_not():
    def load(at, version, serving):
        span_id = f"load-{at}"
        return Change("load", at, "a", "rank", version, version, serving=serving, span_id=span_id)

    both = ("1", "2")
    loads = [load(1, "1", both), load(1, "2", both), load(2, "1", both), load(2, "2", both)]
    loads += [load(3, "3", ("3",)), load(4, "2", ("2",))]

    changed = [change["changed"] for change in change_documents(loads, private=False)]

    assert changed == [[]] * 4 + [["version", "code"]] * 2


def test_the_trend_shows_when_it_changed():
    trend = HISTORY.stats("model")["search"]["trend"]

    assert sum(part["count"] for part in trend) == len(SEARCHES)
    assert trend[-2]["p50_ns"] > 2 * trend[1]["p50_ns"]


def test_the_window_leaves_out_earlier_requests():
    assert HISTORY.stats("version", "rank", secs=20)["10"]["count"] == pytest.approx(400, rel=0.15)


def test_a_relayed_request_counts_once_in_a_fleet_and_as_a_clients_on_its_own():
    rng = random.Random(0)
    proxy = Stage("rank", lambda request, _: 0.012, dispatch="remote")
    sent = simulate(rng, arrivals(rng, 0, 10, 10, server="gateway:1"), proxy)
    run = simulate(rng, arrivals(rng, 0, 10, 9, server="node:1"), Stage("rank", lambda r, _: 0.01))
    for record in run:
        record.caller = "gateway:1"
    fleet = SimulatedHistory(sent + run)

    assert counts("model", history=fleet) == counts("model", "rank", fleet) == {"rank": len(sent)}
    assert counts("server", history=fleet) == {"gateway:1": len(sent), "node:1": len(run)}
    assert counts("instance", history=fleet) == {"rank_0_0": len(run)}
    assert counts("model", history=SimulatedHistory(run)) == {"rank": len(run)}


@pytest.mark.parametrize(
    ("by", "model", "words"),
    [("colour", "", "choose one of"), ("input:", "", "input:NAME"), ("model", "rnak", "`rank`?")],
)
def test_a_mistake_is_named(by, model, words):
    with pytest.raises(Fault) as raised:
        HISTORY.stats(by, model)

    assert words in raised.value.finding.hint


def test_a_window_must_not_end_before_it_begins():
    assert window_of(None, 10**18).length_ns == 3600 * 10**9
    with pytest.raises(Fault, match="ends before"):
        window_of(2, 1)


def test_the_table_fits_and_shows_a_clients_name_as_text():
    rng = random.Random(0)
    names = ("\x1b[2J[bold]", "a" * 60 + "-one", "a" * 60 + "-two")
    requests = arrivals(rng, 0, 30, 10, client=lambda at: rng.choice(names))
    history = SimulatedHistory(simulate(rng, requests, Stage("rank", lambda r, _: 0.01)))
    document = stats_document(history.source(), "", "client", history.window(60), private=False)

    text = render_stats(document, 80).unwrapped().plain

    assert max(map(len, text.split("\n"))) <= 80
    assert "\x1b" not in text and all(part in text for part in ("[bold]", "a-one", "a-two"))

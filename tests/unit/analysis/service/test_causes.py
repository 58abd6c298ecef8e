"""Each planted cause is named first, in simulated traffic, and nothing else is blamed."""

import itertools
import random

import pytest

from clearspan.render.terminal.diagnosis import render_diagnosis
from clearspan.tracing.changes import Change
from clearspan_engines.findings.catalogue import CATALOGUE
from harness.healthy_traffic import KINDS, MODEL
from harness.simulated_service import (
    EPOCH_NS,
    SECOND_NS,
    Request,
    SimulatedHistory,
    Stage,
    arrivals,
    simulate,
)


@pytest.fixture(params=range(3))
def rng(request):
    return random.Random(request.param)


def takes(secs):
    return lambda request, instance: secs


def by_size(request, instance):
    return 0.002 + request.length / 20_000


def versions(*starts):
    """Version 1 serves from the start, and the next from each of these times."""
    return lambda request: str(1 + sum(request.at >= start for start in starts))


def load(at, version, digest, config, **fields):
    wall_ns = EPOCH_NS + at * SECOND_NS
    return Change("load", wall_ns, "a:8000", "rank", version, digest, config, **fields)


def only_cause(records, model, kind, *words, changes=(), **options):
    diagnosis = SimulatedHistory(records, changes, period_secs=5).diagnose(model, **options)
    assert [cause["kind"] for cause in diagnosis["causes"]] == [kind], diagnosis["causes"]
    (cause,) = diagnosis["causes"]
    for word in words:
        assert word in f"{cause['message']} {cause['hint']}"
    assert {*cause["example_ids"]} <= {record.span_id for record in records}
    assert cause["message"] in render_diagnosis(diagnosis).unwrapped().plain
    return cause


def began_secs(cause):
    return (cause["since_ns"] - EPOCH_NS) / SECOND_NS


def test_a_steps_bad_deploy_is_blamed_and_not_the_queue_behind_it(rng):
    rank = Stage("rank", lambda r, _: 0.008 if r.at < 20 else 0.06, version=versions(20))
    requests = arrivals(rng, 0, 40, 25)
    records = simulate(rng, requests, Stage("tokenize", takes(0.002)), rank, model="search")

    for asked in ("search", "rank"):
        cause = only_cause(records, asked, "deploy", "`rank` version 2", "back to version 1")
        assert (cause["model"], began_secs(cause)) == ("rank", pytest.approx(20, abs=0.5))
        assert "`count`" not in cause["hint"]


def test_a_deploy_days_before_the_window_is_still_the_cause(rng):
    day = 86_400
    rank = Stage("rank", lambda r, _: 0.01 if r.at < day else 0.02, version=versions(day))
    requests = [*arrivals(rng, 0, 10, 10), *arrivals(rng, day, day + 10, 10)]
    records = simulate(rng, requests + arrivals(rng, 4 * day, 4 * day + 10, 10), rank)

    assert began_secs(only_cause(records, "rank", "deploy")) == pytest.approx(day, abs=2)


def test_a_harmless_deploy_does_not_hide_the_bad_one_before_it(rng):
    rank = Stage("rank", lambda r, _: 0.01 if r.at < 10 else 0.03, version=versions(10, 20))
    records = simulate(rng, arrivals(rng, 0, 30, 15), rank)

    only_cause(records, "rank", "deploy", "version 2 takes", "back to version 1")


def test_a_deploy_that_slows_only_the_tail_is_found(rng):
    def secs(request, _):
        return 0.15 if request.at > 40 and rng.random() < 0.04 else 0.01

    records = simulate(rng, arrivals(rng, 0, 80, 20), Stage("rank", secs, version=versions(40)))

    only_cause(records, "rank", "deploy", "at p9")


def test_a_slow_canary_is_found(rng):
    requests = arrivals(rng, 0, 40, 20)
    canary = {id(request) for request in requests if request.at > 10 and rng.random() < 0.1}
    rank = Stage("rank", lambda r, _: 0.05 if id(r) in canary else 0.01)
    rank.version = lambda request: "2" if id(request) in canary else "1"

    only_cause(simulate(rng, requests, rank), "rank", "deploy", "version 2")


def test_a_deploy_is_judged_on_inputs_of_like_size(rng):
    """The inputs shrink as the code slows, so the median is no higher than it was."""
    requests = arrivals(
        rng, 0, 60, 15, length=lambda at: rng.choices((20, 600), (1, 2) if at < 30 else (4, 1))[0]
    )
    rank = Stage("rank", lambda r, _: by_size(r, 0) * (1 if r.at < 30 else 3), version=versions(30))

    only_cause(simulate(rng, requests, rank), "rank", "deploy")


def test_a_new_config_is_shown_as_a_diff_but_only_with_the_token(rng):
    rank = Stage("rank", takes(0.005), dispatch="delay_elapsed")
    rank.digest = lambda request: "old" if request.at < 10 else "new"
    rank.batching_secs = lambda request: 0 if request.at < 10 else 0.05
    records = simulate(rng, arrivals(rng, 0, 20, 10), rank)
    changes = [load(0, "1", "old", "a\ndelay: 0\n"), load(10, "1", "new", "a\r\ndelay: 50000\r\n")]

    cause = only_cause(records, "rank", "deploy", "new config of `rank`", changes=changes)

    assert cause["context"]["config_diff"].split("\n")[1:] == [" a", "-delay: 0", "+delay: 50000"]
    public = SimulatedHistory(records, changes).diagnose("rank", private=False)
    assert "delay: 50000" not in str(public)


def test_a_deploy_on_another_server_is_found_from_the_callers_side(rng):
    def served_by(request):
        inner = (("encoder", "1" if request.at < 10 else "2", ""),)
        return (("embed", "1", "x"), *inner * (rng.random() < 0.9))

    proxy = Stage("proxy", lambda r, _: 0.01 if r.at < 10 else 0.04, served_by=served_by)
    proxy.dispatch = "remote"
    requests = arrivals(rng, 0, 20, 10)

    only_cause(
        simulate(rng, requests, proxy), "proxy", "deploy", "remote model `encoder` version 2"
    )


def test_a_rolled_back_deploy_is_over(rng):
    rank = Stage("rank", lambda request, _: 0.04 if 10 < request.at < 20 else 0.01)
    rank.version = lambda request: "2" if 10 < request.at < 20 else "1"

    diagnosis = SimulatedHistory(simulate(rng, arrivals(rng, 0, 30, 10), rank)).diagnose("rank")

    assert (diagnosis["verdict"], diagnosis["causes"]) == ("healthy", [])
    assert [cause["kind"] for cause in diagnosis["ended"]] == ["deploy"]
    assert "over now" in render_diagnosis(diagnosis).unwrapped().plain


@pytest.mark.parametrize("deploys", [(), (20,)])
def test_inputs_that_grew_are_not_put_down_to_a_deploy(rng, deploys):
    requests = arrivals(rng, 0, 40, 10, length=lambda at: 100 if at < 20 else 900)
    stages = Stage("tokenize", by_size), Stage("embed", by_size, version=versions(*deploys))

    records = simulate(rng, requests, *stages, model="search")

    cause = only_cause(records, "search", "input", "`X` grew from [1,100] to [1,900]")
    assert began_secs(cause) == pytest.approx(20, abs=1)


def test_one_clients_large_inputs_and_those_who_waited_are_named(rng):
    requests = arrivals(rng, 0, 60, 20, client=lambda at: rng.choice(("shop", "news")))
    requests += arrivals(rng, 30, 60, 3, client="archive", length=4000)
    records = simulate(rng, requests, Stage("embed", by_size))

    cause = only_cause(records, "embed", "client", "`archive` sends `X` as [1,4000]")

    assert {*cause["context"]["waiting_clients"]} == {"shop", "news"}
    by_id = {record.span_id: record.client for record in records}
    assert {by_id[id] for id in cause["example_ids"]} == {"archive"}
    assert "archive" not in {by_id[id] for id in cause["context"]["waiting_ids"]}


def test_a_client_that_was_always_heavy_is_named(rng):
    requests = arrivals(rng, 0, 30, 20, client="shop")
    requests += arrivals(rng, 0, 30, 3, client="archive", length=4000)

    cause = only_cause(simulate(rng, requests, Stage("embed", by_size)), "embed", "client")

    assert cause["context"]["client"] == "archive"


def test_one_clients_rate_is_named(rng):
    requests = arrivals(rng, 0, 30, 20, client=lambda at: rng.choice(("shop", "news", "crawler")))
    requests += arrivals(rng, 20, 30, 80, client="crawler")
    records = simulate(rng, requests, Stage("embed", takes(0.01)))

    only_cause(records, "embed", "client", "`crawler` sends", "requests a second, up from")


def test_load_from_everyone_is_saturation_of_the_step_that_has_no_room(rng):
    requests = arrivals(
        rng, 0, 30, lambda at: 15 if at < 20 else 58, client=lambda at: rng.choice("aaab")
    )
    stages = Stage("decode", takes(0.02)), Stage("detect", takes(0.04), instances=4)

    records = simulate(rng, requests, *stages, model="photos")

    cause = only_cause(records, "photos", "saturation", "`decode`", "`count`")
    assert began_secs(cause) == pytest.approx(20, abs=3)


@pytest.mark.parametrize("start", [0, 45])
def test_a_slow_instance_is_named(rng, start):
    score = Stage("score", lambda r, instance: 0.07 if instance == 1 and r.at > start else 0.01, 3)

    only_cause(simulate(rng, arrivals(rng, 0, 50, 25), score), "score", "instance", "score_0_1")


def test_a_slow_server_is_named(rng):
    requests = arrivals(rng, 0, 20, 30, server=lambda at: rng.choice(("a:1", "b:1", "c:1")))
    score = Stage("score", lambda request, _: 0.04 if request.server == "b:1" else 0.01, 2)

    only_cause(simulate(rng, requests, score), "score", "server", "b:1")


def test_a_delay_that_gathers_nothing_is_named(rng):
    rank = Stage("rank", takes(0.004), batching_secs=lambda _: 0.02, dispatch="delay_elapsed")
    records = simulate(rng, arrivals(rng, 0, 20, 5), rank)

    only_cause(records, "rank", "batching", "max_queue_delay_microseconds")


def test_a_queue_at_a_model_that_could_batch_leads_to_dynamic_batching(rng):
    records = simulate(rng, arrivals(rng, 0, 5, 120), Stage("rank", takes(0.01)))
    changes = [load(0, "1", "hash1", "", max_batch_size=16)]

    only_cause(records, "rank", "batching", "dynamic_batching", changes=changes)


def test_shapes_that_keep_batches_from_forming_are_named(rng):
    requests = arrivals(rng, 0, 5, 120, length=lambda at: rng.randrange(10, 60))
    records = simulate(rng, requests, Stage("rank", takes(0.01), dispatch="next_has_other_shape"))

    only_cause(records, "rank", "batching", "`X` comes in", "pad")


@pytest.mark.parametrize(
    ("fails", "words"),
    [
        (lambda request: request.length == 7, "have `X` as [1,7]"),
        (lambda request: request.length >= 9, "have `X` as [1,9] or larger"),
        (lambda request: request.length <= 3, "have `X` as [1,3] or smaller"),
        (lambda request: request.length in (5, 8), "have `X` as [1,5] or [1,8]"),
        (lambda request: request.client == "b", "come from client `b`"),
        (lambda request: request.at > 20 and request.at % 0.1 < 0.03, "`rank` version 2"),
    ],
)
def test_what_failures_share_is_named(rng, fails, words):
    fields = {"length": lambda at: rng.randrange(1, 13), "client": lambda at: rng.choice("aaaab")}
    rank = Stage("rank", takes(0.005), version=versions(20), fails=fails)
    records = simulate(rng, arrivals(rng, 0, 40, 15, **fields), rank)

    cause = only_cause(records, "rank", "errors", "`execute_raised`", words)

    assert len(cause["context"]["shared"]) == 1


def test_a_version_that_served_well_before_an_outage_is_not_blamed_for_it(rng):
    rank = Stage("rank", takes(0.005), version=versions(40), fails=lambda request: request.at > 44)

    cause = only_cause(simulate(rng, arrivals(rng, 0, 50, 10), rank), "rank", "errors", "100%")

    assert cause["context"]["shared"] == {}


@pytest.mark.parametrize(("early_share", "secs"), [(0.8, 40), (0.2, 3600)])
def test_a_version_that_failed_before_the_window_or_less_often_is_blamed(rng, early_share, secs):
    def fails(request):
        return request.at >= 60 and rng.random() < (early_share if request.at < 90 else 0.8)

    rank = Stage("rank", takes(0.005), version=versions(60), fails=fails)
    history = SimulatedHistory(simulate(rng, arrivals(rng, 0, 120, 8), rank), period_secs=5)

    (cause,) = history.diagnose("rank", secs)["causes"]

    assert cause["context"]["shared"] == {"version": "rank 2"}


def test_a_service_that_only_fails_has_a_problem(rng):
    rank = Stage("rank", takes(0.005), fails=lambda _: True)

    only_cause(simulate(rng, arrivals(rng, 0, 5, 10), rank), "rank", "errors", "100%")


def failing_in_turn(rng, count, every, codes):
    """Every so many requests, counting back from the last, one fails with the next of `codes`."""
    rank = Stage("rank", takes(0.005), fails=lambda request: (count - request.at) % every == 1)
    records = simulate(rng, [Request(at) for at in range(count)], rank)
    for record, code in zip((r for r in records if r.error), itertools.cycle(codes)):
        record.error = CATALOGUE[code]("it failed", "", model="rank")
        record.findings, record.steps[0].error = [record.error], code
    return records


def test_failures_that_are_too_few_under_each_code_count_together(rng):
    codes = ["execute_raised", "model_error"]
    records = failing_in_turn(rng, 67, 12, codes)

    cause = only_cause(records, "rank", "errors", *codes)

    assert (cause["context"]["codes"], cause["evidence"]) == (codes, ["that is about 6 requests"])


def test_rare_failures_are_no_cause_even_together_but_the_page_does_not_say_healthy(rng):
    records = failing_in_turn(rng, 1000, 100, ["execute_raised", "model_error"])

    diagnosis = SimulatedHistory(records).diagnose("rank")

    page = render_diagnosis(diagnosis).unwrapped().plain
    assert (diagnosis["verdict"], diagnosis["ended"]) == ("healthy", [])
    assert "looks healthy" not in page and "traces --model rank --status error" in page


def test_gradual_decay_is_told_from_a_sudden_slowdown(rng):
    requests = arrivals(rng, 0, 60, 10)
    decaying = Stage("rank", lambda request, _: 0.005 + request.at / 2000)
    sudden = Stage("rank", lambda request, _: 0.005 if request.at < 40 else 0.03)

    only_cause(simulate(rng, requests, decaying), "rank", "decay", "gradually")
    cause = only_cause(simulate(rng, requests, sudden), "rank", "slowdown", "same code and sizes")

    assert began_secs(cause) == pytest.approx(40, abs=1)


def test_a_slowdown_long_after_a_harmless_deploy_is_not_put_down_to_it(rng):
    rank = Stage("rank", lambda r, _: 0.005 if r.at < 40 else 0.03, version=versions(20))

    only_cause(simulate(rng, arrivals(rng, 0, 60, 10), rank), "rank", "slowdown")


def test_the_larger_of_two_causes_comes_first(rng):
    first = Stage("first", lambda r, _: 0.01 if r.at < 20 else 0.02, version=versions(20))
    second = Stage("second", lambda r, instance: 0.2 if instance else 0.01, instances=2)
    records = simulate(rng, arrivals(rng, 0, 60, 5), first, second, model="both")

    causes = SimulatedHistory(records).diagnose("both")["causes"]

    assert [(c["kind"], c["model"]) for c in causes] == [
        ("instance", "second"),
        ("deploy", "first"),
    ]


def test_a_slower_step_beside_a_longer_one_costs_nothing(rng):
    side = Stage("side", lambda r, _: 0.002 if r.at < 10 else 0.008, version=versions(10))
    requests = arrivals(rng, 0, 20, 10)
    records = simulate(rng, requests, Stage("main", takes(0.04), 4), model="both")
    for record, beside in zip(records, simulate(rng, requests, side), strict=True):
        record.steps[0].children += beside.steps

    assert SimulatedHistory(records).diagnose("both")["causes"] == []


def test_cache_hits_are_not_a_fast_twin(rng):
    records = simulate(rng, arrivals(rng, 0, 30, 10), Stage("rank", takes(0.01)))
    for record in records:
        if rng.random() < (0.8 if record.wall_ns < EPOCH_NS + 15 * SECOND_NS else 0.2):
            (step,) = record.steps
            step.queued, step.instance, step.batch, step.begun_ns = False, "", None, 0
            step.end_ns = record.end_ns = step.start_ns + 50_000

    assert SimulatedHistory(records).diagnose("rank")["causes"] == []


def test_a_stray_failure_does_not_dilute_an_outage(rng):
    rank = Stage("rank", takes(0.005), fails=lambda request: not 1 < request.at < 595)
    requests = [Request(0), *arrivals(rng, 1, 600, 5)]

    cause = only_cause(simulate(rng, requests, rank), "rank", "errors", "100%")

    assert began_secs(cause) == pytest.approx(595, abs=2)


def test_a_stray_failure_does_not_revive_an_outage(rng):
    rank = Stage(
        "rank", takes(0.005), fails=lambda request: 20 < request.at < 30 or request.at > 90
    )
    records = simulate(rng, [*arrivals(rng, 0, 90, 10), Request(91)], rank)

    diagnosis = SimulatedHistory(records).diagnose("rank")

    assert (diagnosis["causes"], [cause["kind"] for cause in diagnosis["ended"]]) == (
        [],
        ["errors"],
    )


def test_a_slowdown_before_a_harmless_deploy_is_not_put_down_to_it(rng):
    rank = Stage("rank", lambda r, _: 0.005 if r.at < 30 else 0.03, version=versions(40))

    only_cause(simulate(rng, arrivals(rng, 0, 60, 10), rank), "rank", "slowdown")


def test_one_slow_instance_after_a_harmless_deploy_is_the_instance(rng):
    def secs(request, instance):
        return 0.06 if instance == 1 and request.at > 20 else 0.01

    rank = Stage("rank", secs, 3, versions(20))

    only_cause(simulate(rng, arrivals(rng, 0, 40, 15), rank), "rank", "instance", "rank_0_1")


def test_inputs_whose_cost_is_quadratic_are_not_put_down_to_a_deploy(rng):
    requests = arrivals(rng, 0, 40, 5, length=lambda at: 60 if at < 20 else 180)
    rank = Stage("rank", lambda request, _: request.length**2 / 720_000, version=versions(20))

    only_cause(simulate(rng, requests, rank), "rank", "input")


def test_load_after_a_harmless_change_of_config_is_saturation(rng):
    rank = Stage("rank", takes(0.02), digest=lambda request: "old" if request.at < 20 else "new")
    records = simulate(rng, arrivals(rng, 0, 30, lambda at: 40 if at < 20 else 60), rank)
    changes = [load(0, "1", "old", "a"), load(20, "1", "new", "a\nparameters {}")]

    only_cause(records, "rank", "saturation", changes=changes)


def test_a_backlog_that_is_being_worked_off_is_not_saturation(rng):
    rank = Stage("rank", lambda request, _: 0.02 if request.at else 3, noise=0)
    records = simulate(rng, [Request(number / 25) for number in range(140)], rank)

    assert SimulatedHistory(records).diagnose("rank")["causes"] == []


def test_one_overloaded_server_among_idle_ones_is_named(rng):
    requests = arrivals(rng, 0, 10, 60, server="a:1") + arrivals(rng, 0, 10, 10, server="b:1")

    cause = only_cause(simulate(rng, requests, Stage("rank", takes(0.02))), "rank", "saturation")

    assert "a:1; 1 of 2 servers" in cause["evidence"][0]


@pytest.mark.parametrize("slow", ["a:1", "b:1"])
def test_servers_that_take_traffic_in_turn_are_compared(rng, slow):
    requests = arrivals(rng, 0, 10, 10, server="a:1") + arrivals(rng, 10, 20, 10, server="b:1")
    rank = Stage("rank", lambda request, _: 0.03 if request.server == slow else 0.005)
    starts = [Change("server_start", EPOCH_NS, server) for server in ("a:1", "b:1")]

    only_cause(simulate(rng, requests, rank), "rank", "server", slow, changes=starts)


def test_a_server_that_was_replaced_is_no_longer_a_cause(rng):
    requests = arrivals(rng, 0, 10, 10, server="a:1") + arrivals(rng, 11, 20, 30, server="b:1")
    rank = Stage("rank", lambda request, _: 0.03 if request.server == "a:1" else 0.005)
    start = Change("server_start", EPOCH_NS + 11 * SECOND_NS, "b:1")

    assert SimulatedHistory(simulate(rng, requests, rank), [start]).diagnose("rank")["causes"] == []


def test_a_few_huge_requests_from_one_client_are_named(rng):
    requests = arrivals(rng, 0, 40, 20, client="shop")
    requests += [Request(at, 20_000, "archive") for at in range(22, 40, 3)]
    records = simulate(rng, requests, Stage("embed", by_size))

    (cause,) = SimulatedHistory(records).diagnose("embed")["causes"]

    assert (cause["kind"], cause["context"]["client"]) == ("client", "archive")


def test_a_tail_that_has_grown_with_no_deploy_is_found(rng):
    def secs(request, _):
        return 0.115 if request.at > 60 and rng.random() < 0.04 else 0.015

    records = simulate(rng, arrivals(rng, 0, 150, 12), Stage("rank", secs, 2))

    only_cause(records, "rank", "slowdown", "at p9")


def test_more_calls_for_each_request_are_named(rng):
    lookup = Stage("lookup", takes(0.005), 4)
    records = simulate(rng, arrivals(rng, 0, 10, 10), lookup, model="fraud")
    records += simulate(rng, arrivals(rng, 10, 20, 10), *[lookup] * 4, model="fraud")

    only_cause(records, "fraud", "fanout", "`fraud` calls `lookup` 4 times", "up from 1")

    (part, *_) = SimulatedHistory(records).diagnose("lookup")["time"]
    assert (part["stage"], part["ns"]) == ("execute", pytest.approx(5e6, rel=0.1))


def test_longer_streams_are_named(rng):
    chat = Stage("chat", lambda request, _: 0.06 if request.at < 20 else 0.18, 8)
    records = simulate(rng, arrivals(rng, 0, 40, 5), chat)
    for record in records:
        record.steps[0].response_count = 8 if record.wall_ns < EPOCH_NS + 20 * SECOND_NS else 24

    only_cause(records, "chat", "fanout", "streams 24 responses, up from 8")


def test_a_few_requests_are_not_called_healthy(rng):
    records = simulate(rng, [Request(at) for at in range(5)], Stage("rank", takes(0.01)))

    diagnosis = SimulatedHistory(records).diagnose("rank")

    assert (diagnosis["verdict"], diagnosis["causes"]) == ("too_few", [])


@pytest.mark.parametrize("kind", KINDS)
def test_healthy_traffic_has_no_cause_and_its_time_is_accounted_for(kind):
    """benchmarks/false_alarms.py tries thousands of seeds."""
    for seed in range(8):
        diagnosis = SimulatedHistory(kind(random.Random(seed)), period_secs=10).diagnose(MODEL)

        assert diagnosis["causes"] == []
        assert sum(part["share"] for part in diagnosis["time"]) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("queue_ms", "kinds"), [(20, []), (200, ["deploy"])])
def test_a_deploy_that_makes_batches_form_is_blamed_only_if_calls_lose_by_it(rng, queue_ms, kinds):
    """Lengths vary widely, so the batches are of sizes that single calls had before."""
    rank = Stage("rank", lambda r, _: 0.01 if r.at < 20 else 0.037, 8, version=versions(20))
    rank.batching_secs = lambda r: 0.057 if r.at < 20 else queue_ms / 1000
    requests = arrivals(rng, 0, 40, 20, length=lambda _: rng.randint(100, 4000))
    records = simulate(rng, requests, rank)
    for step in (record.steps[0] for record in records):
        step.batch.size, step.batching_ns = 1 if step.version == "1" else 4, 0

    causes = SimulatedHistory(records, (), period_secs=5).diagnose("rank")["causes"]

    assert [cause["kind"] for cause in causes] == kinds

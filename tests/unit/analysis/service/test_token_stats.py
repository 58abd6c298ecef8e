"""The history counts every token once, and keeps the percentiles of their times."""

import copy
import json
import random

import numpy as np
import pytest
from msgspec import msgpack

from clearspan.analysis.service.stats import stats_document
from clearspan.render.terminal.stats import render_stats
from clearspan.storage.history.rows import summary_row
from clearspan.storage.history.summaries import Tally, merge_summaries
from clearspan.tracing import relay, token_times
from clearspan.tracing.folding import fold_children
from clearspan.tracing.records import TokenTotals
from clearspan.tracing.spans import spans_of
from harness.simulated_llm import Engine, Prompt, generate, looping_client, prompts
from harness.simulated_service import (
    SimulatedHistory,
    Stage,
    arrivals,
    simulate,
    summarize,
)


def chats(ensemble=None, **fields):
    rng = random.Random(0)
    requests = prompts(
        rng,
        *(0, 40, 3),
        client=lambda at: rng.choice(("shop", "news")),
        tokens=lambda at: rng.randrange(20, 900),
        answer=lambda at: rng.randrange(2, 60),
        cached=16,
        **fields,
    )
    return generate(rng, requests, Engine(slots=4), ensemble)


def llm_steps(records):
    return [step for record in records for step in record.walk() if step.tokens]


def counts_of(records):
    usages = [step.tokens for step in llm_steps(records)]
    names = ("input", "output", "cached")
    return [sum(getattr(usage, f"{name}_tokens") for usage in usages) for name in names]


def counts_in(*groups):
    return [sum(g["tokens"][name] for g in groups) for name in ("input", "output", "cached")]


@pytest.mark.parametrize(("ensemble", "asked"), [(None, ""), ("chat", ""), ("chat", "llm")])
def test_each_client_has_its_exact_counts_and_its_times(ensemble, asked):
    records = chats(ensemble)

    groups = SimulatedHistory(records).stats("client", asked)

    for client in ("shop", "news"):
        own, tokens = [r for r in records if r.client == client], groups[client]["tokens"]
        assert counts_in(groups[client]) == counts_of(own)
        times = {
            "first_token": [token_times.time_to_first_token_ns(step) for step in llm_steps(own)],
            "per_token": [token_times.time_per_output_token_ns(s.tokens) for s in llm_steps(own)],
        }
        for name, values in times.items():
            exact = np.quantile(values, [0.5, 0.9, 0.99], method="inverted_cdf")
            assert list(tokens[name].values()) == pytest.approx(exact, rel=0.012)


@pytest.mark.parametrize(
    "by",
    [
        *("model", "step", "version", "instance", "server", "status", "code", "batch_size"),
        *("stage", "input:text_input"),
    ],
)
def test_every_grouping_adds_up_to_all_the_tokens_with_those_of_cancelled_streams(by):
    records = chats("chat", patience=0.8)
    assert {record.outcome for record in records} == {"ok", "cancelled"}

    groups = SimulatedHistory(records).stats(by, "chat").values()

    assert counts_in(*(group for group in groups if "tokens" in group)) == counts_of(records)


def test_tokens_survive_the_merging_of_periods():
    records = chats()
    history = SimulatedHistory(records)
    apart = history.stats("client")["shop"]["tokens"]

    history.rows = [summary_row(merge_summaries(summarize(records), 8, 8))]

    assert history.stats("client")["shop"]["tokens"] == apart


def test_the_tokens_of_calls_that_a_trace_has_folded_still_count():
    record, *others = chats("agent")
    record.steps[0].children += llm_steps(others)
    expected = counts_of([record])

    fold_children(record.steps[0])

    assert len(record.steps[0].children) < 20
    for model in ("agent", "llm"):
        assert counts_in(SimulatedHistory([record]).stats("model", model)[model]) == expected


def test_a_fold_shows_its_tokens_as_plain_numbers():
    record, *others = chats("agent")
    record.steps[0].children += llm_steps(others)
    fold_children(record.steps[0])
    (fold,) = record.steps[0].folds

    spans = json.loads(json.dumps(list(spans_of(record, private=False))))

    (shown,) = spans[1]["attributes"]["clearspan.folded"]
    assert shown["input_tokens"] == fold.tokens.input_tokens > 0


def relayed_to(node_records):
    """Make a gateway's records of the requests that a node served."""
    records = copy.deepcopy(node_records)
    for theirs, ours in zip(node_records, records, strict=True):
        theirs.caller = ours.server = "gateway:8000"
        (step,) = ours.steps
        step.tokens, step.events, step.instance = None, None, "a:8001"
        step.served_tokens = relay.parse_tokens(relay.format_tokens(theirs), step.start_ns)
    return records


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("by", ["model", "client", "instance"])
def test_a_remote_models_tokens_count_once(by, is_shared):
    at_node = chats()
    at_gateway = relayed_to(at_node)

    groups = SimulatedHistory(at_gateway + at_node * is_shared).stats(by)

    assert counts_in(*groups.values()) == counts_of(at_node)
    assert all(group["tokens"]["first_token"] for group in groups.values())


@pytest.mark.parametrize(
    "text",
    [
        *("", "1", True, 1.5),
        *(start + ",0" * 8 for start in ("1,x,0", "-1,0,0", "1,,0", "²,0,0", "1,0,2")),
        *(f"{10**10},0,0" + ",0" * 8, f"1,{10**10},0" + ",0" * 8, "0," * 10 + "9" * 15),
    ],
)
def test_a_nodes_malformed_count_is_ignored(text):
    assert relay.parse_tokens(text, 0) is None


def test_a_later_nodes_further_fields_are_ignored():
    known = range(11, 1, -1)
    text = ",".join(map(str, [*known, 1, "anything"]))

    assert relay.parse_tokens(text, 100) == TokenTotals(*known, 101)


def test_an_engine_is_as_busy_as_its_slots_are_used():
    requests = [looping_client(0, 60) for _ in range(3)]
    records = generate(random.Random(0), requests, Engine(slots=4))

    assert SimulatedHistory(records).stats("step")["llm"]["busy"] == pytest.approx(0.75, abs=0.03)


def test_a_tally_from_before_tokens_were_kept_still_opens():
    stored = msgpack.encode([3, 0, 900, 600, [5, b""], 0])

    assert msgpack.decode(stored, type=Tally).tokens is None


def page_of(records, by, width=80):
    history = SimulatedHistory(records)
    document = stats_document(history.source(), "", by, history.window(3600), private=True)
    return render_stats(document, width).unwrapped().plain


def test_only_the_models_that_have_tokens_are_in_the_table_of_tokens():
    rng = random.Random(0)
    others = simulate(rng, arrivals(rng, 0, 5, 5), Stage("rank", lambda request, _: 0.01))

    assert "tokens" not in SimulatedHistory(others).stats("model")["rank"]
    assert "Tokens" not in page_of(others, "model")
    table = page_of(others + chats(), "model").partition("Tokens")[2]
    assert f"{counts_of(chats())[0]:,}" in table and "rank" not in table


def test_a_time_that_no_call_had_is_a_dash_and_a_clients_name_stays_text():
    records = generate(random.Random(0), [Prompt(0, answer=1, client="\x1b[2Jx")], Engine())

    row = page_of(records, "client").partition("Tokens")[2].splitlines()[2]

    assert "\x1b" not in row and row.split()[-2:] == ["-", "-"]

"""A language model is judged by its tokens: each planted fault is named, and nothing else is."""

import random

import pytest

from clearspan.render.terminal.diagnosis import render_diagnosis
from harness.healthy_llms import LLM_KINDS
from harness.healthy_traffic import MODEL
from harness.simulated_llm import Engine, generate, looping_client, prompts
from harness.simulated_service import EPOCH_NS, SECOND_NS, SimulatedHistory

TRITON_ADVICE = ("instance_group", "`count`", "batching", "max_batch_size")


@pytest.fixture(params=range(2))
def rng(request):
    return random.Random(request.param)


def diagnose(records, model="llm"):
    diagnosis = SimulatedHistory(records, period_secs=10).diagnose(model)
    page = render_diagnosis(diagnosis).unwrapped().plain
    for cause in diagnosis["causes"]:
        assert cause["message"] in page
        assert {*cause["example_ids"]} <= {record.span_id for record in records}
        assert not any(word in cause["hint"] for word in TRITON_ADVICE)
    return diagnosis


def causes_by_kind(records, model="llm"):
    return {cause["kind"]: cause for cause in diagnose(records, model)["causes"]}


def only_cause(records, kind, *words, model="llm"):
    causes = diagnose(records, model)["causes"]
    assert [cause["kind"] for cause in causes] == [kind], causes
    (cause,) = causes
    for word in words:
        assert word in " ".join([cause["message"], cause["hint"], *cause["evidence"]])
    return cause


def began_secs(cause):
    return (cause["since_ns"] - EPOCH_NS) / SECOND_NS


def around(rng, median, spread=0.6):
    """Draw lengths with a long tail. `median` may be a function of the time."""
    median_at = median if callable(median) else lambda at: median
    return lambda at: 2 + int(median_at(at) * rng.lognormvariate(0, spread))


def step_at(secs, before, after):
    return lambda at, *_: before if at < secs else after


def chat(rng, start=0, end=300, rate=1.5, tokens=100, answer=40, **fields):
    fields.setdefault("client", lambda at: rng.choice(("shop", "news", "mail")))
    lengths = {"tokens": around(rng, tokens), "answer": around(rng, answer)}
    return prompts(rng, start, end, rate, **lengths, **fields)


def users(rng, count, start, end):
    lengths = {"tokens": around(rng, 40), "answer": around(rng, 30, 0.3)}
    return [looping_client(start, end, client=f"user{n}", **lengths) for n in range(count)]


@pytest.mark.parametrize("kind", LLM_KINDS)
def test_a_healthy_language_model_has_no_cause(kind, rng):
    assert not diagnose(kind(rng), MODEL)["causes"]


@pytest.mark.parametrize("secs", [8, 120])
@pytest.mark.parametrize("ensemble", [None, "chat"])
def test_eight_clients_on_two_slots_wait_in_the_engines_queue(rng, secs, ensemble):
    records = generate(rng, users(rng, 8, 0, secs), Engine(slots=2), ensemble)

    words = ("its own queue", "2 slots are taken", "raise `max_num_seqs`", "replicas")
    cause = only_cause(records, "saturation", *words, model=ensemble or "llm")

    assert (cause["model"], cause["since_ns"]) == ("llm", None)
    assert (cause["context"]["limit"], cause["context"]["slots"]) == ("model_queue", 2)
    assert cause["context"]["running"] == pytest.approx(2, abs=0.15)
    assert cause["share"] == pytest.approx(0.72, abs=0.08)


@pytest.mark.parametrize("crowding", [0.02, 1])
def test_a_queue_that_forms_is_not_taken_for_slower_tokens(rng, crowding):
    """On a CPU, a second sequence may double the time for each token."""
    requests = [*users(rng, 1, 0, 40), *users(rng, 8, 41, 70)]

    cause = only_cause(generate(rng, requests, Engine(slots=2, crowding=crowding)), "saturation")

    assert began_secs(cause) == pytest.approx(41, abs=3)


def test_a_queue_is_found_although_its_clients_give_up(rng):
    requests = chat(rng, end=120, rate=6, patience=4)

    assert "saturation" in causes_by_kind(generate(rng, requests, Engine(slots=2)))


def test_a_queue_is_found_in_a_thin_sample(rng):
    requests = users(rng, 40, 0, 60)
    records = generate(rng, requests, Engine(slots=8, step_secs=0.002, prefill_secs=1e-5))

    (cause,) = SimulatedHistory(records, period_secs=60).diagnose("llm")["causes"]

    assert "8 slots are taken" in cause["message"]


def test_a_queue_that_has_gone_is_listed_as_over(rng):
    requests = [*users(rng, 8, 0, 40), *users(rng, 1, 50, 110)]

    diagnosis = diagnose(generate(rng, requests, Engine(slots=2)))

    assert diagnosis["verdict"] == "healthy"
    assert [cause["kind"] for cause in diagnosis["ended"]] == ["saturation"]


def test_a_python_models_own_queue_gets_no_advice_on_vllm(rng):
    records = generate(rng, users(rng, 8, 0, 30), Engine(slots=2, counts_tokens=False))

    cause = only_cause(records, "saturation", "its own queue", "more calls at once")

    assert "max_num_seqs" not in cause["hint"]


def test_a_queue_with_free_slots_is_not_put_down_to_max_num_seqs(rng):
    requests = [looping_client(0, 40, tokens=1000) for _ in range(8)]
    records = generate(rng, requests, Engine(slots=256, kv_tokens=2500))

    only_cause(records, "saturation", "slots are free", "`max_num_seqs` is not the limit", "KV")


def test_the_time_is_divided_into_queue_prefill_and_decode(rng):
    parts = diagnose(generate(rng, users(rng, 8, 0, 30), Engine(slots=2)))["time"]

    assert [part["stage"] for part in parts[:3]] == ["model_queue", "decode", "prefill"]
    assert sum(part["share"] for part in parts[:3]) == pytest.approx(1, abs=0.01)


def test_both_the_queue_and_one_clients_long_prompts_are_named(rng):
    reader = looping_client(0, 40, client="reports", tokens=3000)

    causes = causes_by_kind(generate(rng, [reader, *users(rng, 7, 0, 40)], Engine(slots=2)))

    assert set(causes) == {"saturation", "client"}
    assert "client `reports` sends long prompts, of 3,000 tokens" in causes["client"]["message"]
    assert causes["client"]["context"]["usual_input_tokens"] == pytest.approx(42, abs=10)


def test_long_prompts_that_are_cached_are_only_mentioned(rng):
    reader = looping_client(0, 40, client="reports", tokens=3000, cached=2992)
    records = generate(rng, [reader, *users(rng, 7, 0, 40)], Engine(slots=2))

    only_cause(records, "saturation", "client `reports` sends prompts of 3,000 tokens")


@pytest.mark.parametrize("slots", [2, 64])
def test_a_new_client_with_long_prompts_is_named_with_those_who_wait(rng, slots):
    """With many slots the others never queue, but their tokens wait for its prefill."""
    reports = chat(rng, 150, 300, 0.3, tokens=6000, client="reports")
    records = generate(rng, chat(rng, rate=1) + reports, Engine(slots=slots))

    cause = only_cause(records, "client", "`reports` sends long prompts", "other clients wait")

    assert began_secs(cause) == pytest.approx(150, abs=25)
    assert set(cause["context"]["waiting_clients"]) == {"shop", "news", "mail"}
    victims = {record.span_id for record in records if record.client != "reports"}
    assert {*cause["context"]["waiting_ids"]} <= victims


def test_a_client_whose_prompts_grew_is_named_even_if_nobody_waits_for_it(rng):
    reports = chat(rng, 0, 3000, 0.04, tokens=step_at(1500, 100, 5000), client="reports")
    records = generate(rng, chat(rng, end=3000, rate=0.06) + reports, Engine())

    assert only_cause(records, "client", "long prompts")["context"]["client"] == "reports"


def test_a_client_that_holds_the_slots_with_long_answers_is_named(rng):
    essays = [looping_client(100, 300, client="essays", answer=400) for _ in range(4)]
    records = generate(rng, chat(rng, rate=0.7) + essays, Engine(slots=2))

    assert "answers of 400 tokens" in causes_by_kind(records)["client"]["message"]


def test_everyones_longer_prompts_are_an_input(rng):
    records = generate(rng, chat(rng, rate=0.8, tokens=step_at(150, 100, 2000)), Engine())

    only_cause(records, "input", "prompts grew from", "prefill")


def test_longer_answers_are_not_slower_tokens(rng):
    records = generate(rng, chat(rng, answer=step_at(150, 40, 160)), Engine(slots=64))

    cause = only_cause(records, "fanout", "answers of `llm` grew", "max_tokens")

    assert not any("slower" in sentence for sentence in cause["evidence"])


def test_slower_tokens_are_found_although_shorter_answers_hide_them(rng):
    requests = chat(rng, answer=step_at(150, 90, 30))
    records = generate(rng, requests, Engine(slots=64, slowness=step_at(150, 1, 3)))

    cause = only_cause(records, "slowdown", "as many tokens", "the time for each token from 2")

    assert began_secs(cause) == pytest.approx(150, abs=10)


def test_a_slow_deploy_is_blamed_and_not_the_queue_behind_it(rng):
    engine = Engine(slots=4, slowness=step_at(150, 1, 4), version=step_at(150, "1", "2"))

    only_cause(generate(rng, chat(rng), engine), "deploy", "version 2", "in its own queue")


def test_a_deploy_is_not_blamed_for_longer_answers(rng):
    engine = Engine(slots=64, version=step_at(150, "1", "2"))

    only_cause(generate(rng, chat(rng, answer=step_at(150, 40, 160)), engine), "fanout")


def test_a_slow_server_is_told_from_one_that_gets_longer_answers(rng):
    def fleet(answer_on_b, slowness_on_b):
        requests = chat(rng, rate=0.7) + chat(rng, rate=0.7, answer=answer_on_b, server="b:8000")
        engine = Engine(slowness=lambda now, server: slowness_on_b if server == "b:8000" else 1)
        return generate(rng, requests, engine)

    only_cause(fleet(40, 2.5), "server", "b:8000")
    assert not causes_by_kind(fleet(120, 1))


def test_load_that_slows_every_token_is_saturation(rng):
    requests = chat(rng, end=130, rate=step_at(100, 1, 14))
    records = generate(rng, requests, Engine(slots=256, crowding=0.045))

    cause = only_cause(records, "saturation", "sequences at once", "each token takes")

    assert cause["context"]["limit"] == "engine"


def test_preemptions_are_named_with_the_kv_cache(rng):
    requests = [looping_client(0, 200, answer=around(rng, 300, 0.3)) for _ in range(8)]
    records = generate(rng, requests, Engine(slots=16, kv_tokens=1000))

    cause = only_cause(records, "saturation", "KV cache", "preempted", "gpu_memory_utilization")

    assert cause["context"]["limit"] == "kv_cache"


@pytest.mark.parametrize(
    ("repeated", "advice"), [(2000, "enable_prefix_caching"), (0, "varies at the start")]
)
def test_a_prefix_cache_that_stopped_hitting_is_named(rng, repeated, advice):
    requests = chat(rng, rate=0.8, cached=step_at(150, 2000, 0))
    for prompt in requests:
        prompt.tokens, prompt.repeated = prompt.tokens + 2000, prompt.cached or repeated

    cause = only_cause(generate(rng, requests, Engine()), "prefix_cache", "supplies 0%", advice)

    assert began_secs(cause) == pytest.approx(150, abs=5)

"""`clearspan why` names what delayed a request inside a real vLLM."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

from harness import wait_until

from .support import TEXT_MODEL


def complete(client, prompt_tokens, max_tokens, **options):
    """Complete a prompt that shares no prefix with another, and so is not in the cache."""
    prompt = random.choices(range(1000, 20_000), k=prompt_tokens)
    return client.completions.with_raw_response.create(
        model="llm",
        prompt=prompt,
        max_tokens=max_tokens,
        extra_body={"ignore_eos": True},
        **options,
    )


def why(server, response, *flags):
    done = server.cli("why", response.headers["x-span-id"], *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) if flags else " ".join(done.stdout.split())


def test_a_request_that_ran_alone_has_its_three_phases_and_no_cause(server, openai_client):
    verdict = why(server, complete(openai_client, 12, 5), "--json")

    tokens = verdict["tokens"]
    assert (tokens["input_tokens"], tokens["output_tokens"], tokens["causes"]) == (12, 5, [])
    stages = {part["stage"]: part["ns"] for part in verdict["critical_path"]}
    assert (stages["prefill"], stages["decode"]) == (tokens["prefill_ns"], tokens["decode_ns"])
    assert stages["busy_instance"] + stages["model_queue"] == tokens["queue_ns"]
    assert sum(stages.values()) == verdict["duration_ns"]


def test_the_request_that_held_every_slot_is_named(server, openai_client):
    holder = complete(openai_client, 4, 40, n=TEXT_MODEL["max_num_seqs"], stream=True)
    chunks = holder.parse()
    next(chunks)

    waiter = complete(openai_client, 4, 1)
    list(chunks)

    verdict = why(server, waiter, "--json")
    assert (verdict["bottleneck"]["stage"], verdict["reason"]) == ("model_queue", "slots_busy")
    (named,) = verdict["tokens"]["causes"][0]["requests"]
    assert named["span_id"] == holder.headers["x-span-id"]
    assert "raise `max_num_seqs`" in why(server, waiter)


def test_the_long_prompt_that_was_ahead_is_named(server, openai_client):
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(complete, openai_client, 500, 1)
        wait_until(
            lambda: any(request["steps"] for request in server.debug("running")["requests"]),
            "the long prompt has reached the model",
        )
        short = complete(openai_client, 4, 1)

    long_id = sent.result().headers["x-span-id"]
    assert f"request {long_id[:8]} had a prompt of 500 tokens" in why(server, short)

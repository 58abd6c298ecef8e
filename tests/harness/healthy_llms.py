"""Simulated language models with nothing wrong. Each function draws one, and returns records."""

import math

from .healthy_traffic import CLIENTS, MODEL
from .simulated_llm import Engine, Prompt, generate, looping_client, prompts


def _engine(rng):
    """Draw an engine, from a CPU's few slots that slow each other to a GPU's many that do not."""
    slots, step_secs = rng.choice((2, 4, 16, 64)), 10 ** rng.uniform(-2.2, -1)
    return Engine(
        slots=slots,
        step_secs=step_secs,
        crowding=rng.uniform(0.2, 1) / slots,
        prefill_secs=step_secs / 10 ** rng.uniform(1.3, 2.5),
        chunk=rng.choice((512, 2048, 8192)),
        noise=rng.uniform(0.03, 0.3),
    )


def _lengths(rng, median, most):
    spread = rng.uniform(0.3, 1.2)
    return lambda at: 1 + int(min(most, median * rng.lognormvariate(0, spread)))


def _client(rng):
    return lambda at: rng.choices(CLIENTS, (6, 3, 2, 1))[0]


def _cost_secs(engine, requests):
    """Return the time that the mean request takes of an engine whose slots are full."""
    step_secs = engine.step_secs * (1 + engine.crowding * (engine.slots - 1)) / engine.slots
    costs = [(p.tokens - p.cached) * engine.prefill_secs + p.answer * step_secs for p in requests]
    return sum(costs) / len(costs)


def _draw(rng, engine, rate=1, change=lambda prompt: None):
    """Draw prompts at about `rate` a second, and stretch time so that they load it up to 50%."""
    fields = {"tokens": _lengths(rng, 200, 8000), "answer": _lengths(rng, 60, 1500)}
    requests = prompts(rng, 0, rng.choice((60, 300, 1000)), rate, client=_client(rng), **fields)
    for prompt in requests:
        change(prompt)
    stretch = _cost_secs(engine, requests) / rng.uniform(0.05, 0.5)
    for prompt in requests:
        prompt.at *= stretch
    return requests


def _serve(rng, requests, engine):
    if rng.random() < 0.5:
        return generate(rng, requests, engine, MODEL)
    engine.model = MODEL
    return generate(rng, requests, engine)


def varied_lengths(rng):
    """Prompts and answers have long tails. Some hit the prefix cache, and some clients leave."""
    engine, hits, leaving = _engine(rng), rng.random(), rng.choice((0, 0.1))

    def change(prompt):
        prompt.cached = prompt.repeated = int(0.9 * prompt.tokens) * (rng.random() < hits)
        if rng.random() < leaving:
            prompt.patience = rng.uniform(0, prompt.answer * engine.step_secs)

    return _serve(rng, _draw(rng, engine, change=change), engine)


def unlike_clients(rng):
    """One client has always sent prompts ten times as long, and another gets longer answers."""
    engine, (reader, writer) = _engine(rng), rng.sample(CLIENTS, 2)

    def change(prompt):
        prompt.tokens *= 10 if prompt.client == reader else 1
        prompt.answer *= 4 if prompt.client == writer else 1

    return _serve(rng, _draw(rng, engine, change=change), engine)


def daily_tokens(rng):
    """The rate swings tenfold, so more sequences share each step at the peak."""
    engine, day, phase = _engine(rng), rng.uniform(100, 1000), rng.uniform(0, math.tau)
    requests = _draw(rng, engine, lambda at: 0.55 + 0.45 * math.sin(math.tau * at / day + phase))
    return _serve(rng, requests, engine)


def llm_bursts(rng):
    """A client sends several times as many prompts as there are slots, and the queue drains."""
    engine, requests = _engine(rng), []
    size, answer = min(100, engine.slots * rng.randrange(2, 8)), rng.randrange(10, 100)
    period = size * _cost_secs(engine, [Prompt(0, 100, answer)]) / rng.uniform(0.1, 0.5)
    for number in range(rng.randrange(1, 12)):
        client = rng.choice(CLIENTS)
        for _ in range(size):
            at = number * period + rng.uniform(0, 0.01)
            requests.append(Prompt(at, rng.randrange(20, 180), answer, client))
    return _serve(rng, requests, engine)


def a_slot_for_each(rng):
    """No more clients than slots each send one prompt after another."""
    engine = _engine(rng)
    fields = {"tokens": _lengths(rng, 200, 8000), "answer": _lengths(rng, 60, 1500)}
    clients = rng.randint(1, min(16, engine.slots))
    end = 100 * engine.step_secs * rng.choice((60, 300, 1000)) / clients
    requests = [looping_client(0, end, client=f"user{n}", **fields) for n in range(clients)]
    return _serve(rng, requests, engine)


def llm_fleet(rng):
    """Two servers share the load unevenly, and a harmless version is deployed half-way."""
    engine = _engine(rng)
    requests = _draw(rng, engine)
    for prompt in requests:
        prompt.server = rng.choices(("a:8000", "b:8000"), (3, 1))[0]
    engine.version = lambda now: "1" if now < requests[-1].at / 2 else "2"
    return _serve(rng, requests, engine)


def own_queue(rng):
    """A Python model keeps its own queue and counts no tokens. Its calls' lengths vary."""
    engine = _engine(rng)
    engine.counts_tokens = False
    return _serve(rng, _draw(rng, engine), engine)


LLM_KINDS = (
    varied_lengths,
    unlike_clients,
    daily_tokens,
    llm_bursts,
    a_slot_for_each,
    llm_fleet,
    own_queue,
)

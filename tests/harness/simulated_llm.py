"""A seeded simulation of an engine with continuous batching, which makes a server's records."""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from clearspan.tracing.records import BatchFact, Record, ResponseFact, Step
from clearspan.tracing.waits import set_model_queue_wait
from clearspan_engines.findings.catalogue.requests import REQUEST_CANCELLED
from clearspan_engines.protocol.tokens import TokenUsage

from .simulated_service import EPOCH_NS, HOP_SECS, SECOND_NS, ns


@dataclass
class Prompt:
    at: float
    tokens: int = 50
    answer: int = 30
    client: str = ""
    server: str = "a:8000"
    cached: int = 0
    repeated: int = 0
    patience: float = float("inf")  # The client leaves after this many seconds.
    then: Callable = lambda now: None  # This gives the client's next prompt, once this one ends.


@dataclass
class Engine:
    """Each step gives every running sequence a token, and reads a piece of the new prompts."""

    model: str = "llm"
    slots: int = 8
    step_secs: float = 0.02
    crowding: float = 0.02  # Each further sequence makes a step longer by this share.
    prefill_secs: float = 0.0002  # This is for each token.
    chunk: int = 2048
    kv_tokens: int = 10**9
    slowness: Callable = lambda now, server: 1
    version: Callable = lambda now: "1"
    noise: float = 0.1
    counts_tokens: bool = True  # A Python model that keeps its own queue counts none.


@dataclass(eq=False)
class _Sequence:
    prompt: Prompt
    unread: int
    made: int = 0
    preemptions: int = 0
    times: dict = field(default_factory=dict)


def prompts(rng, start, end, rate, **fields):
    """Poisson arrivals. `rate` and each field may be a function of the time."""
    found, at = [], start
    while (at := at + rng.expovariate(rate(at) if callable(rate) else rate)) < end:
        found.append(Prompt(at, **{k: v(at) if callable(v) else v for k, v in fields.items()}))
    return found


def looping_client(start, end, **fields):
    """The first prompt of a client that sends the next as soon as it has an answer."""

    def at(now):
        values = {key: value(now) if callable(value) else value for key, value in fields.items()}
        return Prompt(now + 0.001, then=at, **values) if now < end else None

    return at(start)


def generate(rng, requests, engine, ensemble=None):
    """Run the prompts, on an engine for each server. `ensemble` names a model around it."""
    by_server = defaultdict(list)
    for prompt in requests:
        by_server[prompt.server].append(prompt)
    ended = (each for own in by_server.values() for each in _Run(rng, engine, own).sequences())
    return [_record(rng, engine, sequence, ensemble) for sequence in ended]


class _Run:
    def __init__(self, rng, engine, requests):
        self.rng, self.engine, self.order = rng, engine, count()
        self.due = sorted((prompt.at, next(self.order), prompt) for prompt in requests)
        self.waiting, self.running, self.now = deque(), [], 0.0

    def sequences(self):
        while self.due or self.waiting or self.running:
            if not (self.waiting or self.running):
                self.now = max(self.now, self.due[0][0] + HOP_SECS)
            self._schedule()
            self._step()
            yield from self._finish()

    def _room(self):
        return self.engine.kv_tokens - sum(s.prompt.tokens + s.made for s in self.running)

    def _schedule(self):
        while self.due and self.due[0][0] + HOP_SECS <= self.now:
            prompt = heapq.heappop(self.due)[2]
            self.waiting.append(_Sequence(prompt, prompt.tokens - prompt.cached))
        while self._room() < len(self.running) > 1:
            evicted = self.running.pop()
            evicted.preemptions, evicted.unread = evicted.preemptions + 1, evicted.prompt.tokens
            self.waiting.appendleft(evicted)
        while self.waiting and len(self.running) < self.engine.slots:
            first = self.waiting[0]
            if self.running and self._room() <= first.prompt.tokens + first.made + len(
                self.running
            ):
                break
            first.times.setdefault("scheduled", self.now)
            self.running.append(self.waiting.popleft())

    def _step(self):
        engine, running, budget = self.engine, self.running, self.engine.chunk
        for sequence in running:
            read = min(budget, sequence.unread)
            sequence.unread, budget = sequence.unread - read, budget - read
        secs = engine.step_secs * (1 + engine.crowding * (len(running) - 1))
        secs += (engine.chunk - budget) * engine.prefill_secs
        secs *= engine.slowness(self.now, running[0].prompt.server)
        secs *= self.rng.lognormvariate(0, engine.noise)
        steps = 1
        if budget == engine.chunk:  # Steps in which nothing new happens are taken together.
            until_arrival = (self.due[0][0] - self.now) / secs if self.due else 16
            left = min(sequence.prompt.answer - sequence.made for sequence in running)
            steps = max(1, int(min(16, left, until_arrival, self._room() / len(running))))
        self.now += steps * secs
        for sequence in running:
            if not sequence.unread:
                sequence.made += steps
                sequence.times.setdefault("first", self.now)
                sequence.times["last"] = self.now

    def _finish(self):
        for group in (self.running, self.waiting):
            for sequence in list(group):
                prompt = sequence.prompt
                if sequence.made >= prompt.answer or self.now > prompt.at + prompt.patience:
                    group.remove(sequence)
                    sequence.times["end"] = self.now
                    if following := prompt.then(self.now):
                        heapq.heappush(self.due, (following.at, next(self.order), following))
                    yield sequence


def _record(rng, engine, sequence, ensemble):
    prompt, times = sequence.prompt, {name: ns(secs) for name, secs in sequence.times.items()}
    inputs = (("text_input", "BYTES", (1,), 4 * prompt.tokens),)
    version = engine.version(prompt.at)
    step = Step(0, engine.model, version, f"hash{version}", ns(prompt.at) + 20_000, inputs, [])
    step.queued, step.instance = True, f"{engine.model}_0_0"
    step.batch, step.end_ns = BatchFact(0, 1, 1, "unbatched"), times["end"] + 50_000
    taken_ns = ns(prompt.at + HOP_SECS / 2)
    step.called_ns, step.returned_ns = taken_ns, taken_ns + 30_000
    waited_ns = None
    if "first" in times:  # vLLM tells when it scheduled a call only with the first token.
        waited_ns = max(0, times["scheduled"] - taken_ns)
        step.begun_ns = step.called_ns = taken_ns + waited_ns
        step.responses, step.response_count = [ResponseFact(0, times["last"], ())], sequence.made
    set_model_queue_wait(step, taken_ns, waited_ns)
    if engine.counts_tokens:
        step.tokens = TokenUsage(prompt.tokens, sequence.made, slots=engine.slots)
        if "first" in times:
            usage = step.tokens
            usage.cached_tokens, usage.repeated_tokens = prompt.cached, prompt.repeated
            usage.preemptions, usage.scheduled_ns = sequence.preemptions, times["scheduled"]
            usage.first_token_ns, usage.last_token_ns = times["first"], times["last"]
    top = step
    if ensemble:
        top = Step(0, ensemble, "1", "hash1", step.start_ns, inputs, [], end_ns=step.end_ns)
        top.children = [step]
    ids = rng.randbytes(8).hex(), rng.randbytes(16).hex()
    wall_ns = EPOCH_NS + round(prompt.at * SECOND_NS)
    record = Record(*ids, "http", "/v1/completions", top.model, wall_ns, ns(prompt.at), [top])
    record.end_ns, record.client, record.server = step.end_ns + 50_000, prompt.client, prompt.server
    if sequence.made < prompt.answer:
        record.error = REQUEST_CANCELLED("the client left", "there is nothing to do")
        step.error = top.error = record.error.code
    return record

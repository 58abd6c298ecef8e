"""A seeded queueing simulation that makes the records a server would, with no clock and no I/O."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from clearspan.analysis.service.diagnosis import diagnosis_document
from clearspan.analysis.service.stats import stats_document
from clearspan.analysis.service.window import Window
from clearspan.storage.history.collector import Collector
from clearspan.storage.history.loop_load import IDLE_LOOP
from clearspan.storage.history.rows import change_row, summary_row
from clearspan.storage.history.source import HistorySource
from clearspan.tracing.records import BatchFact, Gate, Record, ResponseFact, Skip, Step
from clearspan_engines.findings.catalogue.lifecycles import EXECUTE_RAISED

SECOND_NS = 10**9
EPOCH_NS = 1_800_000_000 * SECOND_NS  # The wall clock reads this at second 0.
HOP_SECS = 0.0002


@dataclass
class Request:
    at: float
    length: int = 8
    client: str = ""
    server: str = "a:8000"


@dataclass
class Stage:
    """A model with a FIFO queue. Each function takes a `Request`, and `secs` its instance too."""

    model: str
    secs: Callable
    instances: int = 1
    version: Callable = lambda request: "1"
    digest: Callable = lambda request: ""
    fails: Callable = lambda request: False
    runs: Callable = lambda request: True  # An ensemble skips the stage for other requests.
    batching_secs: Callable = lambda request: 0
    served_by: Callable = lambda request: ()
    dispatch: str = "unbatched"
    noise: float = 0.15
    hiccups: float = 0.002  # This share of the calls stalls for up to 30 ms.


def arrivals(rng, start, end, rate, **fields):
    """Poisson arrivals. `rate` and each field may be a function of the time."""
    requests, at = [], start
    while (at := at + rng.expovariate(rate(at) if callable(rate) else rate)) < end:
        values = {key: value(at) if callable(value) else value for key, value in fields.items()}
        requests.append(Request(at, **values))
    return requests


def simulate(rng, requests, *stages, model=None):
    """Pass the requests through the stages in turn. With a `model`, they are its ensemble."""
    flights = [_Flight(request, request.at + HOP_SECS) for request in requests]
    for position, stage in enumerate(stages):
        free = defaultdict(lambda count=stage.instances: [0.0] * count)
        for flight in sorted(flights, key=lambda flight: flight.now):
            if flight.failed_in:
                continue
            if stage.runs(flight.request):
                _run(rng, stage, flight, free[flight.request.server])
            else:
                flight.skips.append(Skip(stage.model, position, "c", "condition", Gate("c", ())))
    return [_record(rng, flight, model) for flight in flights]


@dataclass
class _Flight:
    request: Request
    now: float
    steps: list = field(default_factory=list)
    failed_in: str = ""
    skips: list = field(default_factory=list)


def ns(secs):
    return SECOND_NS + round(secs * SECOND_NS)


def _inputs(request):
    return (("X", "FP32", (1, request.length), 4 * request.length),)


def _run(rng, stage, flight, free):
    request, instance = flight.request, free.index(min(free))
    delay = stage.batching_secs(request)
    begun = max(flight.now + delay, free[instance]) + HOP_SECS / 2
    secs = stage.secs(request, instance) * rng.lognormvariate(0, stage.noise)
    free[instance] = done = begun + secs + (rng.random() < stage.hiccups) * rng.uniform(0, 0.03)
    version = stage.version(request)
    digest = stage.digest(request) or f"hash{version}"
    step = Step(0, stage.model, version, digest, ns(flight.now), _inputs(request), [])
    step.queued, step.instance = True, f"{stage.model}_0_{instance}"
    step.batch, step.batching_ns = BatchFact(0, 1, 1, stage.dispatch), round(delay * SECOND_NS)
    step.begun_ns = step.called_ns = ns(begun)
    step.returned_ns, step.end_ns = ns(done), ns(done + HOP_SECS / 2)
    step.served_by = stage.served_by(request)
    if stage.fails(request):
        step.error, flight.failed_in = EXECUTE_RAISED.name, stage.model
    else:
        step.responses, step.response_count = [ResponseFact(0, ns(done), ())], 1
    flight.steps.append(step)
    flight.now = done + HOP_SECS


def _record(rng, flight, model):
    request, (top, *_) = flight.request, flight.steps
    if model:
        top = Step(0, model, "1", "hash1", top.start_ns, _inputs(request), [])
        top.children, top.end_ns = flight.steps, flight.steps[-1].end_ns
        top.skips = flight.skips or None
    ids = rng.randbytes(8).hex(), rng.randbytes(16).hex()
    wall_ns = EPOCH_NS + round(request.at * SECOND_NS)
    record = Record(*ids, "http", "/infer", top.model, wall_ns, ns(request.at), [top])
    record.end_ns, record.step_count = ns(flight.now), len(flight.steps) + bool(model)
    record.client, record.server = request.client, request.server
    if flight.failed_in:
        record.error = EXECUTE_RAISED("it raised", "fix it", model=flight.failed_in)
        record.findings = [record.error]
    return record


def summarize(records, period_secs=1, loop=IDLE_LOOP):
    """Summarize records as their servers would have."""
    periods = defaultdict(list)
    for record in records:
        periods[record.server, record.end_wall_ns // (period_secs * SECOND_NS)].append(record)
    summaries = []
    for (server, _), members in periods.items():
        collector = Collector(server, lambda name: True)
        collector.add(members)
        summaries += collector.summaries(loop)
    return summaries


class SimulatedHistory:
    """A history in memory, and the questions that can be asked of it."""

    def __init__(self, records, changes=(), period_secs=1, loop=IDLE_LOOP):
        summaries = summarize(records, period_secs, loop)
        self.rows = [*map(summary_row, summaries), *map(change_row, changes)]
        self.end_ns = max(record.end_wall_ns for record in records)

    def source(self):
        return HistorySource(Path("no such folder"), unwritten=self.rows)

    def window(self, secs):
        return Window(self.end_ns - secs * SECOND_NS, self.end_ns)

    def diagnose(self, model, secs=3600, private=True):
        return diagnosis_document(self.source(), model, self.window(secs), private=private)

    def stats(self, by, model="", secs=3600):
        document = stats_document(self.source(), model, by, self.window(secs), private=True)
        return {group["key"]: group for group in document["groups"]}

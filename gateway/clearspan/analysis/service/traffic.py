"""The history's samples of one service, as a table of calls for each model that it uses."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np

from ...storage.history.samples import Sample, StepSample
from ...storage.history.summaries import Reservoir, Summary
from ...tracing.records import ServedModel, TokenTotals

_TOKEN_COLUMNS = (
    *("input_tokens", "uncached_tokens", "repeated_tokens", "output_tokens", "sequences"),
    *("preemptions", "prefill_ns", "decode_ns", "decode_steps"),
)
_NO_TOKENS = (0,) * len(_TOKEN_COLUMNS) + (False,)
# A cancelled call's last report of tokens may be missing. So its tokens count as timed only if
# their prefill and decode cover this share of its work.
_MIN_TIMED_SHARE = 0.8
# A table has a row for each sampled request that called the model, in the order of their arrival.
Calls = np.recarray[Any, Any]
_COLUMNS = np.dtype(
    [
        ("wall_ns", np.int64),
        ("weight", float),  # The row stands for this many requests.
        ("request_ns", float),  # This is the time of the whole request.
        ("size", float),  # This counts the bytes of the call's inputs.
        ("batch_size", float),
        # These are the times of `StepSample`, where each is described.
        *((f"{name}_ns", float) for name in ("total", "own", "path", "queue", "batching", "busy")),
        ("work_ns", float),  # Unlike the others, this is for one call and not for all of them.
        # This is `work_ns` and, for the service's own model, the request's time in the gateway.
        ("service_ns", float),
        ("calls", float),
        ("model_queue_ns", float),
        # These are for a language model's mean call, as `work_ns` is. They are 0 for other models.
        *((name, float) for name in _TOKEN_COLUMNS),
        ("is_timed", bool),  # The call's tokens and their times are known.
        ("build", object),  # This is equal for calls that ran the same version, code and config.
        ("client", object),
        ("server", object),
        ("instance", object),
        ("step", object),
        ("sample", object),
    ]
)
# These bound the work, whatever the rate and the length of the window.
_WINDOW_SAMPLES = 6000
_EARLIER_SAMPLES = 4000
_SECOND_NS = 10**9
_MIN_PAUSE_NS = 5 * _SECOND_NS
# Instances whose `utilization` is at least this high have no time to spare.
SATURATED = 0.85
_NOT_REACHED = StepSample("", "", "", "", "", (), 0, "")


@dataclass(frozen=True)
class Traffic:
    """The requests to `model`. Those from before `since_ns` serve only as a baseline."""

    model: str
    since_ns: int
    # The key is a model, and the first is `model` itself. Cancelled requests are in both, because
    # clients that time out would otherwise hide the slowest calls.
    succeeded: dict[str, Calls]
    failed: dict[str, Calls]

    @property
    def requests(self) -> Calls:
        return self.succeeded[self.model]

    def in_window(self, calls: Calls) -> Calls:
        return since(calls, self.since_ns)

    def until(self, wall_ns: int) -> "Traffic":
        """Return the traffic as it was at an earlier time."""
        succeeded, failed = (
            {model: pick(calls, calls.wall_ns <= wall_ns) for model, calls in tables.items()}
            for tables in (self.succeeded, self.failed)
        )
        return replace(self, succeeded=succeeded, failed=failed)

    def called_by(self, model: str) -> set[str]:
        """Name the models below a model, at any depth."""
        below = {model}
        for _ in self.succeeded:
            found = {name for name in self.succeeded if self.parent_of(name) in below}
            if found <= below:
                break
            below |= found
        return below - {model}

    def parent_of(self, model: str) -> str:
        calls = self.succeeded[model]
        return str(calls.step[-1].parent) if len(calls) and model != self.model else ""


def traffic_of(model: str, summaries: Sequence[Summary], since_ns: int) -> Traffic:
    """Build the tables. For a model that others call, each of those calls counts as a request."""

    def samples(reservoirs: list[Reservoir]) -> Iterator[tuple[str, float, Sample]]:
        for is_in_window, budget in ((True, _WINDOW_SAMPLES), (False, _EARLIER_SAMPLES)):
            pairs = zip(summaries, reservoirs, strict=True)
            chosen = [pair for pair in pairs if (pair[0].last_ns >= since_ns) == is_in_window]
            yield from thinned(chosen, budget)

    succeeded = _rows_by_model(model, samples([s.samples.succeeded for s in summaries]))
    failed = _rows_by_model(model, samples([s.samples.failed for s in summaries]))
    for name, rows in failed.items():
        succeeded[name] += [row for row in rows if row[-1].is_cancelled]
    served, failures = ({name: _table(r) for name, r in of.items()} for of in (succeeded, failed))
    return Traffic(model, since_ns, served, failures)


def traffic_from(model: str, samples: Iterable[tuple[str, float, Sample]]) -> Traffic:
    """Build a `Traffic` from (server, weight, sample) triples. Failures are not set apart."""
    rows = _rows_by_model(model, samples)
    return Traffic(model, 0, {name: _table(of_model) for name, of_model in rows.items()}, {})


def pick(calls: Calls, rows: Any) -> Calls:
    """Return the rows that a mask or a slice selects."""
    chosen: Calls = calls[rows]
    return chosen


def since(calls: Calls, wall_ns: int) -> Calls:
    return pick(calls, calls.wall_ns >= wall_ns)


def span_ns(calls: Calls) -> float:
    """Return the time from the first arrival to the last."""
    return float(calls.wall_ns[-1] - calls.wall_ns[0]) if len(calls) else 0.0


def idle_gaps_ns(calls: Calls) -> tuple[Any, float]:
    """Return how long no call was open before each later arrival, and the time that all took."""
    starts = calls.wall_ns - calls.wall_ns[0]
    ends = np.maximum.accumulate(starts + calls.request_ns)
    return (starts[1:] - ends[:-1]).clip(0), float(ends[-1])


def pause_threshold_ns(calls: Calls) -> float:
    """Return the gap beyond which traffic counts as having paused. This needs two calls."""
    return float(max(_MIN_PAUSE_NS, 20 * np.quantile(np.diff(calls.wall_ns), 0.9)))


def rate(calls: Calls) -> float:
    """Return the requests a second."""
    return float(calls.weight.sum()) * _SECOND_NS / max(span_ns(calls), _SECOND_NS / 10)


def mean(calls: Calls, values: Any) -> float:
    """Return the mean of a column over the requests that the rows stand for."""
    return float(np.average(values, weights=calls.weight)) if len(calls) else 0.0


def instance_count(calls: Calls) -> int:
    return max(1, len({pair for pair in zip(calls.server, calls.instance, strict=True) if pair[1]}))


def that_ran(calls: Calls) -> Calls:
    """Leave out the calls that reached no instance, such as cache hits. An ensemble keeps all."""
    has_run = calls.instance != ""
    return pick(calls, has_run) if has_run.any() else calls


def utilization(calls: Calls) -> float:
    """Return the share of the time for which a model's instances were busy with these calls."""
    lasted_ns = (calls.wall_ns - calls.wall_ns[0] + calls.total_ns).max()
    return min(1.0, float(calls.weight @ calls.busy_ns / max(1, lasted_ns * instance_count(calls))))


def is_remote(calls: Calls) -> bool:
    return bool(len(calls)) and that_ran(calls).step[-1].dispatch == "remote"


def _table(rows: list[tuple[Any, ...]]) -> Calls:
    calls: Calls = np.array(sorted(rows, key=itemgetter(0)), _COLUMNS).view(np.recarray)
    if any(step.served_by for step in calls.step):
        calls.build += np.array(list(_remote_builds(calls)), object)
    return calls


def _remote_builds(calls: Calls) -> Iterator[str]:
    """Yield, for each call of a remote model, the builds that its server was known to have.

    A call lists only the models that it reached, so its own list may differ with no deploy.
    """
    first_seen = {build[0]: build for step in calls.step[::-1] for build in step.served_by}
    by_endpoint: dict[str, dict[str, ServedModel]] = defaultdict(first_seen.copy)
    for step in calls.step:
        by_endpoint[step.instance] |= {build[0]: build for build in step.served_by}
        yield str(list(by_endpoint[step.instance].values()))


def thinned(
    reservoirs: list[tuple[Summary, Reservoir]], budget: int
) -> Iterator[tuple[str, float, Sample]]:
    """Yield about `budget` samples, each with its server and its weight.

    A period's share grows as the root of its length, which favours the short periods of the recent
    past without leaving out the long ones.
    """
    shares = [math.sqrt(max(1, (s.last_ns - s.first_ns) / _SECOND_NS)) for s, _ in reservoirs]
    held = np.array([len(reservoir.encoded) for _, reservoir in reservoirs])

    def quotas(scale: int) -> Any:
        return np.minimum(held, np.ceil(np.multiply(shares, scale)))

    scale = 1 + bisect_left(range(1, budget), budget, key=lambda scale: quotas(scale).sum())
    for (summary, reservoir), quota in zip(reservoirs, quotas(scale), strict=True):
        for sample in reservoir.samples(int(quota)):
            yield summary.series.server, reservoir.population / quota, sample


def _rows_by_model(
    model: str, samples: Iterable[tuple[str, float, Sample]]
) -> dict[str, list[tuple[Any, ...]]]:
    rows: dict[str, list[tuple[Any, ...]]] = defaultdict(list, {model: []})
    for server, weight, sample in samples:
        for name, row in _rows_of(model, sample, server, weight):
            rows[name].append(row)
    return rows


def _rows_of(
    model: str, sample: Sample, server: str, weight: float
) -> Iterator[tuple[str, tuple[Any, ...]]]:
    steps = steps_from(model, sample)
    if not steps:
        return
    top = steps[0]
    request_ns, gateway_ns = top.total_ns, 0.0
    if not top.parent:
        request_ns, gateway_ns = sample.total_ns, time_in_gateway(sample)
    # A request may call an inner model many times, and then its row stands for each of those calls.
    repeats = max(1, top.calls) if top.parent else 1
    for step in steps:
        work_ns = step.work_ns / max(1, step.calls)
        sums = (step.total_ns, step.own_ns, step.path_ns, step.queue_ns, step.batching_ns)
        row = (
            *(sample.wall_ns, weight * repeats, request_ns / repeats),
            *(step.input_bytes, step.batch_size or 1),
            *(ns / repeats for ns in (*sums, step.busy_ns)),
            *(work_ns, work_ns + (gateway_ns if step is top else 0), step.calls / repeats),
            step.model_queue_ns / repeats,
            *(_token_columns(step, sample) if step.tokens else _NO_TOKENS),
            f"{step.version} {step.digest}",
            *(sample.client, server, step.instance, step, sample),
        )
        yield step.model or model, row


def _token_columns(step: StepSample, sample: Sample) -> tuple[float, ...]:
    tokens = step.tokens or TokenTotals()
    uncached = max(0, tokens.input_tokens - tokens.cached_tokens)
    sums = (
        *(tokens.input_tokens, uncached, tokens.repeated_tokens, tokens.output_tokens),
        *(tokens.sequences, tokens.preemptions, tokens.prefill_ns, tokens.decode_ns),
        tokens.decode_steps,
    )
    is_whole = (
        not sample.code or tokens.prefill_ns + tokens.decode_ns >= _MIN_TIMED_SHARE * step.work_ns
    )
    return *(each / max(1, step.calls) for each in sums), tokens.prefill_ns > 0 and is_whole


def steps_from(model: str, sample: Sample) -> list[StepSample]:
    """Return a model's step and those below it, or nothing if the request says nothing of it."""
    if not sample.steps:  # The request was refused before it reached its model.
        return [_NOT_REACHED] if sample.blamed in ("", model) else []
    if sample.steps[0].model == model:
        return sample.steps
    steps: list[StepSample] = []
    for step in sample.steps:
        if step.model == model or any(step.parent == above.model for above in steps):
            steps.append(step)
    is_blamed = any(step.model == sample.blamed for step in steps)
    return steps if is_blamed or sample.is_cancelled or not sample.code else []


def time_in_gateway(sample: Sample) -> float:
    """Return the part of a request's time in which it neither waited for a model nor ran on one."""
    in_models_ns = sum(
        [
            step.path_ns * min(1, step.staged_ns / step.own_ns)
            for step in sample.steps
            if step.own_ns
        ]
    )
    return max(0.0, sample.total_ns - sample.cold_start_ns - in_models_ns)

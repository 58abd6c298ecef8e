"""Turns the history's samples of whole requests into calls to one model, with its own time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...storage.history.samples import Sample, StepSample
from ...storage.history.summaries import Summary
from .traffic import steps_from, thinned


class SampledCall(NamedTuple):
    """A request to a model, or the mean of one request's calls to it."""

    server: str
    weight: float  # The sample stands for this many requests.
    sample: Sample
    steps: list[StepSample]  # The first is the model's own.
    duration_ns: int
    repeats: int

    @property
    def end_ns(self) -> int:
        """When the request ended, which is the time by which the history counts it."""
        return self.sample.wall_ns + self.sample.total_ns

    @property
    def has_failed(self) -> bool:
        return bool(self.sample.code) and not self.sample.is_cancelled


def sampled_calls(model: str, summaries: Sequence[Summary], budget: int) -> list[SampledCall]:
    """Return the sampled calls, thinned to about `budget` successes and `budget` failures."""
    succeeded = thinned([(summary, summary.samples.succeeded) for summary in summaries], budget)
    failed = thinned([(summary, summary.samples.failed) for summary in summaries], budget)
    return [*calls_among(model, succeeded), *calls_among(model, failed)]


def calls_among(model: str, samples: Iterable[tuple[str, float, Sample]]) -> Iterator[SampledCall]:
    """Yield a call for each (server, weight, sample) whose request reached `model`."""
    for server, weight, sample in samples:
        if steps := steps_from(model, sample):
            own = steps[0]
            repeats = max(1, own.calls) if own.parent else 1
            duration_ns = own.total_ns // repeats if own.parent else sample.total_ns
            yield SampledCall(server, weight, sample, steps, duration_ns, repeats)

"""A past request as a baseline sees it, whether it comes from a trace or from the history."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low
from typing import NamedTuple

from clearspan_engines.protocol.tokens import TokenUsage

from ..storage.history.samples import Sample, StepSample, sample_of
from ..tracing.records import Record, Step, TokenTotals

# Requests are of like size if their inputs are within this factor. It is narrow enough that a model
# whose cost is quadratic does not take twice as long for one as for the other.
_LIKE_INPUT_FACTOR = 4 / 3
_LIKE_RESPONSES_FACTOR = 1.5
_LIKE_OUTPUT_TOKENS_FACTOR = 1.5


class Component(NamedTuple):
    """A model that a request ran. `via` names the remote step through which it was reached."""

    model: str
    via: str = ""

    @property
    def step(self) -> str:
        """The local model in whose time this one's is counted."""
        return self.via or self.model


class Build(NamedTuple):
    """A model's version, and the hash of its config and code."""

    version: str
    digest: str


Builds = dict[Component, frozenset[Build]]


@dataclass(eq=False)
class Observation:
    """One request: when it ran, how long it took, how large it was, and which code served it."""

    span_id: str
    wall_ns: int
    duration_ns: int
    input_bytes: int
    responses: int | None  # The history does not keep this.
    builds: Builds
    executed: frozenset[str]  # These are the models that ran, and did not answer from the cache.
    source: Record | Sample
    # These are the input and output tokens of each call to a language model.
    tokens: tuple[tuple[int, int], ...] = ()
    # Ensembles skipped these models, and nothing else called them.
    skipped: frozenset[str] = frozenset()

    @cached_property
    def steps(self) -> dict[str, StepSample]:
        """Each model's times. Few observations need them, so they are worked out on demand."""
        sample = sample_of(self.source) if isinstance(self.source, Record) else self.source
        return {step.model: step for step in sample.steps}

    def overlaps(self, other: "Observation") -> bool:
        return (
            self.wall_ns <= other.wall_ns + other.duration_ns
            and other.wall_ns <= self.wall_ns + self.duration_ns
        )

    def skipped_part_of(self, other: "Observation") -> bool:
        """Whether this request took a branch that leaves out a model which the other called."""
        return bool(self.skipped) and any(each.model in self.skipped for each in other.builds)

    def has_like_input(self, other: "Observation") -> bool:
        """Whether two requests are of like size. A language model's work is its tokens."""
        if self.tokens and other.tokens:
            ours, theirs = (list(map(sum, zip(*e.tokens, strict=True))) for e in (self, other))
            return _within(ours[0], theirs[0], _LIKE_INPUT_FACTOR) and _within(
                ours[1], theirs[1], _LIKE_OUTPUT_TOKENS_FACTOR
            )
        return _within(self.input_bytes, other.input_bytes, _LIKE_INPUT_FACTOR)

    def has_like_responses(self, other: "Observation") -> bool:
        if self.responses is None or other.responses is None:
            return True
        return _within(self.responses, other.responses, _LIKE_RESPONSES_FACTOR)


Observations = Sequence[Observation]


def observe_record(record: Record) -> Observation:
    """Reduce a record, which must have a step and an end."""
    steps = list(record.walk())
    skipped = frozenset(skip.model for step in steps for skip in step.skips or ())
    return Observation(
        record.span_id,
        record.wall_ns,
        record.end_ns - record.start_ns,
        sum(fact[3] for fact in steps[0].inputs),
        steps[0].response_count,
        _builds_of(steps),
        frozenset(step.model for step in steps if step.queued),
        record,
        _token_counts(step.tokens or step.served_tokens for step in steps),
        skipped.difference(step.model for step in steps),
    )


def observe_sample(sample: Sample) -> Observation:
    """Reduce a sample from the history, which must have a step."""
    return Observation(
        sample.span_id,
        sample.wall_ns,
        sample.total_ns,
        sample.steps[0].input_bytes,
        None,
        _builds_of(sample.steps),
        frozenset(step.model for step in sample.steps if step.dispatch),
        sample,
        _token_counts(step.tokens for step in sample.steps),
        frozenset(sample.skipped),
    )


def conflict(one: Builds, other: Builds) -> list[Component]:
    """List the models that both ran, but with no build in common.

    A model that only one of them ran says nothing, since requests may take different paths.
    """
    return [key for key, builds in one.items() if key in other and builds.isdisjoint(other[key])]


def median_ns(observations: Iterable[Observation]) -> int:
    return median_low(observation.duration_ns for observation in observations)


def p90_ns(observations: Observations) -> int:
    durations = sorted(observation.duration_ns for observation in observations)
    return durations[(len(durations) - 1) * 9 // 10]


def _builds_of(steps: Iterable[Step | StepSample]) -> Builds:
    builds: dict[Component, set[Build]] = defaultdict(set)
    for step in steps:
        builds[Component(step.model)].add(Build(step.version, step.digest))
        for model, version, digest in step.served_by:
            builds[Component(model, step.model)].add(Build(version, digest))
    return {component: frozenset(found) for component, found in builds.items()}


def _token_counts(calls: Iterable[TokenUsage | TokenTotals | None]) -> tuple[tuple[int, int], ...]:
    return tuple((call.input_tokens, call.output_tokens) for call in calls if call)


def _within(one: int, other: int, factor: float) -> bool:
    return max(one, other) <= factor * min(one, other)

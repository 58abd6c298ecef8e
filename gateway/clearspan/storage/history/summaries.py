"""A summary of one model's requests on one server over a period, and how summaries merge.

The sample is *bottom-k*: it holds the requests with the lowest span IDs. Those are random, so it is
uniform, and the lowest IDs of several samples are a uniform sample of all their periods together.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter

from msgspec import Raw, Struct, msgpack

from ...tracing.ranges import BuildRange, merge_ranges
from ...tracing.records import TensorFact
from .samples import Sample
from .sketch import Sketch, merge_sketches
from .token_tally import TokenTally, add_token_tallies

# Every request counts under this field, whose one key is empty.
TOTAL = ""
INPUT_PREFIX = "input:"
# Past a field's limit, its least used keys are counted together under this one.
OTHER = "(other)"
MAX_INPUT_FIELDS = 16
MAX_KEYS = 64
_MAX_SHAPES = 16
_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_SPAN_ID = attrgetter("span_id")
_decode_sample = msgpack.Decoder(Sample).decode


class Tally(Struct, array_like=True, gc=False):
    """The exact totals of a group of requests or calls, and a sketch of their durations."""

    count: int
    errors: int
    total_ns: int
    busy_ns: int  # They held instances for this long. A batch's members share its time.
    sketch: Sketch
    input_bytes: int = 0  # In a field of an input, this is the size of the largest.
    tokens: TokenTally | None = None  # These include the tokens of the models that they called.


# This maps a field, such as "client", to the tally of each of its keys.
Tallies = dict[str, dict[str, Tally]]


class Counts(Struct, array_like=True, gc=False):
    """The tallies of clients' requests to a model, and of the calls that they led to."""

    requests: Tallies
    calls: dict[str, Tallies]  # The key is the name of a step, or of a model that was called.
    parents: dict[str, str]  # This names the model that called each of those.
    ranges: tuple[BuildRange, ...] = ()  # These are the values of all those models' tensors.


class Reservoir(Struct, array_like=True, gc=False):
    """A uniform sample of `population` requests, in the order of their span IDs."""

    population: int
    # A reader seldom needs all the samples, and decoding them would be most of its work.
    encoded: list[Raw]

    @classmethod
    def of(cls, population: int, samples: Iterable[Sample]) -> "Reservoir":
        return cls(population, [Raw(msgpack.encode(sample)) for sample in samples])

    def samples(self, limit: int | None = None) -> list[Sample]:
        """Return the samples, or the first few. Their IDs are random, so those are uniform too."""
        return list(map(_decode_sample, self.encoded[:limit]))


class Samples(Struct, array_like=True, gc=False):
    """Failures are sampled apart, so that a few of them are not lost among many successes."""

    succeeded: Reservoir
    failed: Reservoir


class Series(Struct, array_like=True, gc=False, frozen=True):
    """Whose requests a summary counts."""

    server: str
    model: str  # This is empty for requests that named no model of the repository.
    caller: str = ""  # This is the clearspan that relayed the requests, if one did.


class Summary(Struct, gc=False):
    """The requests of a series that ended from `first_ns` to `last_ns`, by the wall clock."""

    series: Series
    first_ns: int
    last_ns: int
    counts: Counts
    samples: Samples

    @property
    def models(self) -> tuple[str, ...]:
        """The model that the clients asked for, and those that it called."""
        return (self.series.model, *self.counts.calls)


def merge_summaries(summaries: Sequence[Summary], successes: int, failures: int) -> Summary:
    """Join summaries of one series. The sizes of the two samples must be no larger than theirs."""
    calls: dict[str, list[Tallies]] = defaultdict(list)
    for summary in summaries:
        for model, tallies in summary.counts.calls.items():
            calls[model].append(tallies)
    return Summary(
        summaries[0].series,
        min(summary.first_ns for summary in summaries),
        max(summary.last_ns for summary in summaries),
        Counts(
            merge_tallies([summary.counts.requests for summary in summaries]),
            {model: merge_tallies(tallies) for model, tallies in calls.items()},
            {model: by for each in summaries for model, by in each.counts.parents.items()},
            tuple(merge_ranges(each for summary in summaries for each in summary.counts.ranges)),
        ),
        Samples(
            _merge_reservoirs([each.samples.succeeded for each in summaries], successes),
            _merge_reservoirs([each.samples.failed for each in summaries], failures),
        ),
    )


def merge_tallies(parts: Iterable[Tallies]) -> Tallies:
    """Add tallies up, and keep the result within the limits on fields and keys."""
    fields: dict[str, dict[str, list[Tally]]] = defaultdict(lambda: defaultdict(list))
    for part in parts:
        for field, tallies in part.items():
            for key, tally in tallies.items():
                fields[field][key].append(tally)
    inputs = [field for field in fields if field.startswith(INPUT_PREFIX)]
    inputs.sort(key=lambda field: -sum(t.count for of in fields[field].values() for t in of))
    for field in inputs[MAX_INPUT_FIELDS:]:
        del fields[field]
    merged: Tallies = {}
    for field, by_key in fields.items():
        groups: dict[str, list[Tally]] = defaultdict(list)
        for key, shown in bounded_keys(field, by_key).items():
            groups[shown] += by_key[key]
        merged[field] = {key: add_up(tallies) for key, tallies in groups.items()}
    return merged


def bounded_keys(
    field: str, by_key: dict[str, list[Tally]], limit: int = MAX_KEYS
) -> dict[str, str]:
    """Map each key of a field to the key under which it counts, which is itself if there is room.

    Too many shapes become ranges of size. Of other keys, those that took the most time stay.
    """
    if field.startswith(INPUT_PREFIX):
        if len(by_key) > _MAX_SHAPES or not all(key.startswith("[") for key in by_key):
            return {key: _size_range(tallies[0].input_bytes) for key, tallies in by_key.items()}
    elif len(by_key) > limit:
        ranked = sorted(by_key, key=lambda key: -sum(tally.total_ns for tally in by_key[key]))
        return {key: key if rank < limit - 1 else OTHER for rank, key in enumerate(ranked)}
    return {key: key for key in by_key}


def add_up(tallies: Sequence[Tally]) -> Tally:
    if len(tallies) == 1:
        return tallies[0]
    return Tally(
        sum([tally.count for tally in tallies]),
        sum([tally.errors for tally in tallies]),
        sum([tally.total_ns for tally in tallies]),
        sum([tally.busy_ns for tally in tallies]),
        merge_sketches([tally.sketch for tally in tallies]),
        max([tally.input_bytes for tally in tallies]),
        add_token_tallies([tally.tokens for tally in tallies]),
    )


def input_key(fact: TensorFact) -> str:
    """Name an input's group by its shape. Text gets its size too, which no shape shows."""
    _, datatype, shape, size = fact
    dimensions = f"[{','.join(map(str, shape))}]"
    return f"{dimensions} {_size_range(size)}" if datatype == "BYTES" else dimensions


def _size_range(size: int) -> str:
    """Name the powers of two between which a size lies, as in "4-8 KiB"."""
    if not size:
        return "0 B"
    unit, power = divmod(size.bit_length() - 1, 10)
    return f"{1 << power}-{2 << power} {_BYTE_UNITS[unit]}"


def _merge_reservoirs(reservoirs: Sequence[Reservoir], size: int) -> Reservoir:
    samples = [sample for reservoir in reservoirs for sample in reservoir.samples(size)]
    samples.sort(key=_SPAN_ID)
    return Reservoir.of(sum(reservoir.population for reservoir in reservoirs), samples[:size])

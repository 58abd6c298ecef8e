"""What the history keeps of a sampled request: for each model, what ran and how long it took.

These structs are stored as arrays, so a new field goes at the end and has a default.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct

from clearspan_engines.findings.finding import clip
from clearspan_engines.protocol.events import Event

from ...tracing.cold_starts import COLD_START, cold_start_ns, cold_starts
from ...tracing.records import Record, ServedModel, Step, TensorFact, TokenTotals
from ...tracing.token_totals import add_totals, own_totals
from ...tracing.waits import SHAPE_SPLIT_EVENT, has_event, model_queue_waits, queue_waits
from .loop_load import IDLE_LOOP, BusiestLoop

MAX_NAME_CHARS = 128
SPLIT_BY_SHAPE = "next_has_other_shape"
_MAX_INPUTS = 4
_MAX_DIMENSIONS = 8
_MAX_LENGTH = 2**63 - 1
_SUMMED_TIMES = ("total", "own", "queue", "batching", "work", "busy", "held", "model_queue")


class StepSample(Struct, array_like=True, gc=False, omit_defaults=True):
    """One request's calls to one model. Times are sums over the calls, the rest is the longest's.

    A call waits (`queue_ns`, then `batching_ns`) and then works (`work_ns`). What remains of
    `own_ns`, after any `held_ns`, is spent between the gateway and the worker.
    """

    model: str
    parent: str  # This is the model that called it, and is empty for the client's own model.
    version: str
    digest: str
    instance: str
    inputs: tuple[TensorFact, ...]  # These are the largest few, in order of size.
    batch_size: int
    dispatch: str  # This is the batch's reason, such as "remote". It is empty if it never ran.
    calls: int = 0
    responses: int = 0
    total_ns: int = 0  # This includes the models that it called, and `own_ns` does not.
    own_ns: int = 0
    path_ns: int = 0  # This much of `own_ns` was on the request's critical path.
    queue_ns: int = 0
    batching_ns: int = 0
    work_ns: int = 0
    busy_ns: int = 0  # This is its share of the time for which its batch held an instance.
    # It waited this long for something other than a busy instance or a batch, and mostly for this.
    held_ns: int = 0
    held_for: str = ""
    served_by: tuple[ServedModel, ...] = ()
    # If the worker sampled its stack, this is the line on which it spent the most time.
    line: str = ""
    line_ns: int = 0
    line_cpu_ns: int = 0
    profiled_ns: int = 0  # The stacks cover this much of the call, which leaves out its start.
    # These are the model's own tokens, and not those of the models it called.
    tokens: TokenTotals | None = None
    model_queue_ns: int = 0  # This much of `queue_ns` was in a queue that the model keeps itself.

    @property
    def staged_ns(self) -> int:
        """The time that has a stage of its own, which is all but the gateway's."""
        return self.queue_ns + self.batching_ns + self.held_ns + self.work_ns

    @property
    def input_bytes(self) -> int:
        return sum([fact[3] for fact in self.inputs])


class Sample(Struct, array_like=True, gc=False, omit_defaults=True):
    """One request. Its first step is the model that the client asked for, if it got that far."""

    span_id: str
    wall_ns: int
    total_ns: int
    client: str
    steps: list[StepSample]
    gateway_percent: int = 0  # The server's busiest event loop was busy for this share of the time.
    code: str = ""  # This is the code of the error that ended the request.
    blamed: str = ""  # This is the model that the error blames.
    is_cancelled: bool = False
    busiest_process: str = ""  # This names the process of that loop. See `BusiestLoop`.
    cold_start_ns: int = 0  # The request waited this long for its model to load on demand.
    # If the request or a step waited for a load, this names the model and the reason it was cold.
    cold_start: tuple[str, str] | None = None
    skipped: tuple[str, ...] = ()  # Ensembles skipped these models, and nothing else called them.


def sample_of(record: Record, loop: BusiestLoop = IDLE_LOOP) -> Sample:
    """Reduce a finished request's record to a sample."""
    reducer = _StepReducer(record.end_ns)
    for step in record.steps[:1]:
        reducer.add(step, "", step.start_ns, reducer.end_of(step))
    took_ns = record.end_ns - record.start_ns
    client, steps = clip(record.client, MAX_NAME_CHARS), reducer.samples()
    sample = Sample(record.span_id, record.wall_ns, took_ns, client, steps, loop.percent)
    sample.busiest_process = loop.process
    if reducer.skipped:
        sample.skipped = tuple(sorted(reducer.skipped - {step.model for step in steps}))
    if waits := cold_starts(record) or reducer.cold_starts:
        sample.cold_start_ns = cold_start_ns(record)
        sample.cold_start = waits[0].attributes["model"], waits[0].attributes["reason"]
    if (error := record.error) is not None:
        sample.code, sample.is_cancelled = error.code, record.outcome == "cancelled"
        sample.blamed = clip(str(error.context.get("model", "")), MAX_NAME_CHARS)
    return sample


def slots_freed_ns(step: Step, end_ns: int) -> int:
    """Return when a language model's call would have freed its instance, had it used all of it.

    Its `execute` returns at once, so the instance counts as busy by the share of its slots in use.
    The result allows for the division of a batch's time among its members.
    """
    usage = step.tokens
    if usage is None or not usage.slots:
        return step.returned_ns + step.output_ns
    members = step.batch.size if step.batch else 1
    used = min(usage.sequences, usage.slots)
    return step.begun_ns + (end_ns - step.begun_ns) * members * used // usage.slots


def largest_inputs(inputs: Sequence[TensorFact], limit: int) -> tuple[TensorFact, ...]:
    """Return the largest inputs, cut to size, since a refused request may name anything."""
    return tuple(map(_storable, sorted(inputs, key=lambda fact: -fact[3])[:limit]))


@lru_cache(maxsize=1024)
def _storable(fact: TensorFact) -> TensorFact:
    name, datatype, shape, size = fact
    dimensions = tuple(min(length, _MAX_LENGTH) for length in shape[:_MAX_DIMENSIONS])
    return clip(name, MAX_NAME_CHARS), datatype, dimensions, size


class _StepReducer:
    """Walks a request's steps, and sums them for each model."""

    def __init__(self, end_ns: int) -> None:
        self._end_ns = end_ns
        self._by_model: dict[str, StepSample] = {}
        self._longest_ns: dict[str, int] = {}
        self._folded: Counter[str] = Counter()
        self.cold_starts: list[Event] = []
        self.skipped: set[str] = set()

    def end_of(self, step: Step) -> int:
        return max(step.start_ns, step.end_ns or self._end_ns)

    def add(self, step: Step, parent: str, from_ns: int, to_ns: int) -> None:
        """Add a step and all below it. The request waited for it from `from_ns` to `to_ns`."""
        total_ns = self.end_of(step) - step.start_ns
        sample = self._sample_for(step, parent, total_ns)
        if step.skips:
            self.skipped.update(skip.model for skip in step.skips)
        below_ns = path_below_ns = 0
        if step.children:
            below_ns = sum(to - at for _, at, to in self._waits(step, step.start_ns, self._end_ns))
            for child, at, to in self._waits(step, from_ns, to_ns):
                path_below_ns += to - at
                self.add(child, step.model, at, to)
        for fold in step.folds or ():
            self._folded[fold.model] += fold.count
            folded_ns = min(fold.total_ns, max(0, to_ns - from_ns - path_below_ns))
            if repeated := self._by_model.get(fold.model):
                repeated.path_ns += folded_ns
                if repeated.tokens:
                    repeated.tokens = add_totals([repeated.tokens, fold.tokens])
            below_ns, path_below_ns = below_ns + fold.total_ns, path_below_ns + folded_ns
        sample.calls += 1
        sample.total_ns += total_ns
        sample.own_ns += max(0, total_ns - below_ns)
        sample.path_ns += to_ns - from_ns - path_below_ns
        if step.tokens or step.served_tokens:
            sample.tokens = add_totals([sample.tokens, own_totals(step)])
        if step.queued:
            self._add_stages(sample, step, below_ns)

    def samples(self) -> list[StepSample]:
        """Return the sums. A repeat that was folded away counts as one of average length."""
        for model, count in self._folded.items():
            if sample := self._by_model.get(model):
                for name in _SUMMED_TIMES:
                    summed_ns = getattr(sample, f"{name}_ns")
                    setattr(sample, f"{name}_ns", summed_ns + summed_ns * count // sample.calls)
                sample.calls += count
        return list(self._by_model.values())

    def _sample_for(self, step: Step, parent: str, total_ns: int) -> StepSample:
        """Find a model's sample, and let it describe this call if that is its longest so far."""
        sample = self._by_model.get(step.model)
        if sample is None:
            sample = StepSample(step.model, parent, "", "", "", (), 0, "")
            self._by_model[step.model] = sample
        if total_ns >= self._longest_ns.get(step.model, 0):
            self._longest_ns[step.model] = total_ns
            sample.version, sample.digest = step.version, step.digest
            sample.instance, sample.served_by = step.instance, step.served_by
            sample.inputs = largest_inputs(step.inputs, _MAX_INPUTS)
            if step.batch is not None:
                sample.batch_size, sample.dispatch = step.batch.size, step.batch.reason
            if has_event(step, SHAPE_SPLIT_EVENT):  # Another reason may have hidden this one.
                sample.dispatch = SPLIT_BY_SHAPE
            sample.responses = step.response_count
            if step.events:
                _note_hottest_line(sample, step)
        return sample

    def _waits(self, step: Step, from_ns: int, to_ns: int) -> list[tuple[Step, int, int]]:
        """List each child with the interval for which the step waited for it, which may be empty.

        This works back from the end: at each time, the step waited for the child that ended last.
        """
        waits = []
        for child in sorted(step.children or (), key=lambda child: -self.end_of(child)):
            at_ns, end_ns = max(from_ns, child.start_ns), min(to_ns, self.end_of(child))
            if at_ns < end_ns:
                to_ns = at_ns
            waits.append((child, at_ns, max(at_ns, end_ns)))
        return waits[::-1]

    def _add_stages(self, sample: StepSample, step: Step, below_ns: int) -> None:
        end_ns = self.end_of(step)
        holds, batching_ns = queue_waits(step)
        waited_ns, held_ns = (step.begun_ns or end_ns) - step.start_ns, sum(holds.values())
        sample.batching_ns += batching_ns
        sample.queue_ns += max(0, waited_ns - batching_ns - held_ns)
        if holds:
            sample.held_ns += held_ns
            sample.held_for = max(holds, key=holds.__getitem__)
        if step.paused_ns > sample.held_ns:
            sample.held_for = "slow_reader"
        sample.held_ns += step.paused_ns
        for since_ns, until_ns in model_queue_waits(step) if step.events else ():
            sample.model_queue_ns += max(0, (until_ns or end_ns) - since_ns)
        if not step.begun_ns:
            return
        freed_ns = step.returned_ns + step.output_ns if step.returned_ns else end_ns
        # A decoupled model works on after `execute` has returned and freed its instance.
        worked_ns = max(freed_ns, step.responses[-1].at_ns) if step.responses else end_ns
        work_ns = max(0, min(worked_ns, end_ns) - step.begun_ns - below_ns - step.paused_ns)
        if step.events and (cold_ns := min(work_ns, cold_start_ns(step))):
            self.cold_starts += cold_starts(step)
            if cold_ns > sample.held_ns:
                sample.held_for = COLD_START
            sample.held_ns, work_ns = sample.held_ns + cold_ns, work_ns - cold_ns
        sample.work_ns += work_ns
        if step.tokens:
            freed_ns = slots_freed_ns(step, end_ns)
        sample.busy_ns += max(0, freed_ns - step.begun_ns) // (step.batch.size if step.batch else 1)


def _note_hottest_line(sample: StepSample, step: Step) -> None:
    for event in step.events or ():
        if event.name == "profile" and (line := (profile := event.attributes).get("where")):
            sample.line, sample.profiled_ns = line, profile["wall_ns"]
            sample.line_ns, sample.line_cpu_ns = profile["where_ns"], profile["where_cpu_ns"]

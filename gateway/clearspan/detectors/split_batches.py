"""Warns when requests that wait together run one by one, because their shapes differ."""

from collections import deque
from collections.abc import Sequence

from clearspan_engines.findings.catalogue.waste import BATCHES_SPLIT_BY_SHAPE
from clearspan_engines.findings.finding import Finding, name_list
from clearspan_engines.protocol.events import RAGGED_BATCH
from clearspan_engines.protocol.tensors import Shape

from ..batching.policy import JOINING_ENGINES, layout_of
from ..calls import Call
from ..tracing.waits import has_event
from .base import InputFacts, ModelDetector, WatchedModel

_WINDOW_REQUESTS = 50
_MIN_RAN_ALONE = 30


class SplitBatches(ModelDetector):
    """Counts the requests that ran alone while one of another shape could have joined them."""

    wants_batches = True

    @classmethod
    def applies_to(cls, model: WatchedModel) -> bool:
        inputs = model.signature.inputs.values()
        may_differ = any(spec.optional or -1 in spec.shape[1:] for spec in inputs)
        return may_differ and model.scheduler.gathers and model.signature.max_batch_size > 1

    def __init__(self, model: WatchedModel) -> None:
        super().__init__(model)
        ragged = frozenset(name for name, spec in model.signature.inputs.items() if spec.ragged)
        concatenates = model.engine in JOINING_ENGINES
        padded = frozenset(model.signature.pad_values)
        self._is_split_by_engine = concatenates and bool(ragged - padded)
        # The batcher lets ragged inputs differ in shape, but an engine that concatenates may not.
        self._padded_or_ragged, self._padded = padded | ragged, padded
        self._request_count = 0
        # For each of the latest requests that ran alone, this has the value of `_request_count`.
        self._ran_alone: deque[int] = deque(maxlen=_MIN_RAN_ALONE)
        self._example: tuple[InputFacts, InputFacts, frozenset[str]] | None = None

    def observe(self, calls: Sequence[Call], left_out: InputFacts | None) -> None:
        self._request_count += len(calls)
        if len(calls) == 1:
            if left_out is not None:
                self._count_alone(calls[0].input_facts, left_out, self._padded_or_ragged)
        elif self._is_split_by_engine and not any(has_event(c.step, RAGGED_BATCH) for c in calls):
            self._count_unique_shapes(calls)

    def check(self, now_ns: int) -> Finding | None:
        example, self._example = self._example, None
        return self._finding(*example) if example else None

    def _count_unique_shapes(self, calls: Sequence[Call]) -> None:
        groups: dict[object, list[InputFacts]] = {}
        for call in calls:
            layout = layout_of(call.input_facts, self._padded)
            groups.setdefault(layout, []).append(call.input_facts)
        listed = list(groups.values())
        for position, group in enumerate(listed):
            if len(group) == 1:
                self._count_alone(group[0], listed[position - 1][0], self._padded)

    def _count_alone(
        self, inputs: InputFacts, other: InputFacts, may_differ: frozenset[str]
    ) -> None:
        self._ran_alone.append(self._request_count)
        is_recent = self._request_count - self._ran_alone[0] < _WINDOW_REQUESTS
        if is_recent and len(self._ran_alone) == _MIN_RAN_ALONE:
            self._example = inputs, other, may_differ

    def _finding(self, one: InputFacts, other: InputFacts, may_differ: frozenset[str]) -> Finding:
        signature = self.model.signature
        first, second = ({name: shape for name, _, shape, _ in facts} for facts in (one, other))
        absent = [name for name in signature.inputs if (name in first) != (name in second)]
        unequal = [
            name
            for name in signature.inputs
            if name in first.keys() & second.keys() - may_differ
            and first[name][1:] != second[name][1:]
        ]
        name = (unequal or absent)[0]
        shapes: list[Shape] = [given[name] for given in (first, second) if name in given]
        if unequal:
            difference = f"has shape {list(shapes[0])} in one and {list(shapes[1])} in the next"
            hint = self._shape_hint(unequal)
        else:
            difference = "is optional, and only some of them have it"
            hint = f"send {name_list(absent)} in every request, with a neutral value if need be"
        return BATCHES_SPLIT_BY_SHAPE(
            f"most requests to model `{signature.model}` run in a batch of one although others are "
            f"waiting, because input `{name}` {difference}",
            hint,
            tensor=name,
            input_shapes=shapes,
            max_batch_size=signature.max_batch_size,
            declared_at=signature.inputs[name].where,
        )

    def _shape_hint(self, unequal: list[str]) -> str:
        names, entries = name_list(unequal), ",".join(f"{name}=0" for name in unequal)
        if self.model.config.HasField("sequence_batching"):
            padding = f"pad {names} to one shape, or to a few, in the client or in an earlier step"
        else:
            padding = (
                f"pad {names} with the parameter `CLEARSPAN_PAD`, as in `{entries}`, if the model "
                "ignores such padding, and list the outputs to cut back in `CLEARSPAN_TRIM`"
            )
        if self.model.engine in JOINING_ENGINES:
            return padding
        return (
            f"{padding}; or set `allow_ragged_batch: true` on {names}, so that `execute` gets "
            "requests of unequal shapes together"
        )

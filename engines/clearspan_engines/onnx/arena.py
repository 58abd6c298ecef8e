"""Finds memory that ONNX Runtime's arena takes for an ever larger input, and never gives back."""

from collections.abc import Callable, Sequence
from math import prod

from ..sdk import Reporter, WorkerCall, WorkerState, describe
from ..sdk.codes import ARENA_GROWTH
from .options import ARENA_SHRINKAGE

_MIN_STEP_BYTES = 8 << 20
_MIN_GROWTH_BYTES = 150 << 20
# `max_batch_size` bounds the growth that comes from more rows, so much more of it is normal.
_MIN_GROWTH_FROM_ROWS_BYTES = 1 << 30


class ArenaWatch:
    """Measures memory around each batch that is larger than all before it. Those soon get rare."""

    def __init__(self, state: WorkerState, reporter: Reporter, measure: Callable[[], int]) -> None:
        self._state, self._reporter, self._measure = state, reporter, measure
        self._most_elements = 0
        self._first_row_elements = 0
        self._row_size_varies = False
        # Growth counts from the end of the first run, which a warm-up may make large on purpose.
        self._first_bytes: int | None = None
        self._before_bytes = 0
        self._reported_growth = 0

    def begin_if_largest(self, calls: Sequence[WorkerCall]) -> bool:
        """Return whether this batch is the largest so far. If so, call `end` after it has run."""
        elements = 0
        for call in calls:
            for tensor in call.inputs:
                elements += prod(tensor.shape)
        if self._state.signature.pad_values:  # Padding makes every row as large as the largest.
            per_row = (sum(prod(tensor.shape[1:]) for tensor in call.inputs) for call in calls)
            elements = sum(call.rows for call in calls) * max(per_row)
        if elements <= self._most_elements:
            return False
        self._most_elements = elements
        row_elements = elements // (sum(call.rows for call in calls) or 1)
        self._first_row_elements = self._first_row_elements or row_elements
        self._row_size_varies |= row_elements != self._first_row_elements
        self._before_bytes = self._measure()
        return True

    def end(self, calls: Sequence[WorkerCall]) -> None:
        """Measure what the batch has left behind, and warn if that has become much."""
        try:
            self._judge(calls, self._measure())
        except Exception as error:  # A detector's bug must not fail the batch.
            self._reporter.report_bug(error)

    def _judge(self, calls: Sequence[WorkerCall], size: int) -> None:
        self._state.growth_is_explained = True
        if self._first_bytes is None:
            self._first_bytes = size
        growth = size - self._first_bytes
        least = _MIN_GROWTH_BYTES if self._row_size_varies else _MIN_GROWTH_FROM_ROWS_BYTES
        least *= self._reporter.load.shared_by or 1  # Each instance's run needs its own memory.
        least = max(least, self._first_bytes // 2, 2 * self._reported_growth)
        if growth < least or size - self._before_bytes < _MIN_STEP_BYTES:
            return
        self._reported_growth = growth
        finding = self._reporter.finding(
            ARENA_GROWTH,
            f"the memory of model `{self._reporter.model}` has stepped up with its largest input, "
            f"from {self._first_bytes >> 20} to {size >> 20} MiB, and ONNX Runtime's arena keeps "
            "it for smaller ones",
            self._hint(),
            instance=self._reporter.load.instance,
            batch_size=len(calls) if len(calls) > 1 else None,
            input_shapes=[f"{t.name} {describe(t.datatype, t.shape)}" for t in calls[0].inputs],
        )
        self._reporter.report(finding)

    def _hint(self) -> str:
        # Shrinkage is not advised, because it keeps the memory if the large run was the first.
        hint = 'add `parameters { key: "enable_mem_arena" value { string_value: "false" } }`'
        if ARENA_SHRINKAGE in self._reporter.load.config.get("parameters", ()):
            hint += f" in place of `{ARENA_SHRINKAGE}`"
        return f"{hint}, so that each run frees its memory; or bound the input's size"

"""Finds a model whose answer does not depend on its input.

Many healthy models mostly give one answer: a classifier its commonest label, a detector "nothing
here". Three things tell them from a fault:

- Their runs of one answer end. A model whose run has once ended is not reported again.
- An answer that looks like a label, or like a count of none, needs a far longer run.
- A constant beside an output that does vary, such as a sample rate or anchors, is left alone.
"""

import zlib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic_ns

import numpy as np

from ...findings.catalogue.tensors import CONSTANT_OUTPUT
from ...findings.finding import Finding
from ...protocol.tensors import FLOAT_TYPES, Array, has_nan
from ...protocol.values import ValueRange, format_value
from ..reporter import Reporter
from ..state import WorkerState
from ..value_measures import MIN_ELEMENTS, Measure, thinned, value_range
from .base import CallValues, ProducedTensor, ValueDetector

_MIN_RUN = 150
_MIN_RUN_OF_A_LABEL = 5000
# Shorter runs happen by chance, as with a client's first trials, and so their end proves nothing.
_MIN_TELLING_RUN = 3
# Inputs that are scaled to [0, 1], or standardized, stay well within this magnitude.
_MAX_SCALED_INPUT = 10
_REPORT_EVERY_NS = 600 * 10**9
_MAX_NAMED_INPUTS = 3


@dataclass
class _Run:
    """The latest sampled calls in which one output was the same."""

    length: int = 0
    thinned_digest: tuple[object, ...] = ()
    whole_digest: int | None = None
    has_ended_before: bool = False
    report_at_ns: int = 0

    def add(self, answer: Array) -> None:
        digest = (answer.shape, zlib.crc32(thinned(answer).tobytes()))
        # A sparse mask may differ only between the elements that were read. Hashing all of it is
        # slow, so that waits until the answer seems to repeat.
        whole = zlib.crc32(answer.tobytes()) if digest == self.thinned_digest else None
        if whole is None or self.whole_digest not in (None, whole):
            self.has_ended_before |= self.length >= _MIN_TELLING_RUN
            self.length = 0
        self.thinned_digest, self.whole_digest = digest, whole
        self.length += 1


class ConstantOutputDetector(ValueDetector):
    """Warns of a floating-point output that is identical for many different inputs."""

    def __init__(self, state: WorkerState, reporter: Reporter) -> None:
        super().__init__(state, reporter)
        self._runs: dict[str, _Run] = defaultdict(_Run)
        self._inputs: deque[Mapping[str, Measure]] = deque(maxlen=_MIN_RUN)

    def inspect(self, call: CallValues) -> Iterator[Finding]:
        floats = [output for output in call.outputs if output.datatype in FLOAT_TYPES]
        # A stream often opens with the same response, and a sequence answers from its state.
        has_state = "sequence_batching" in self.reporter.load.config
        if not floats or self.state.signature.decoupled or has_state:
            return
        self._inputs.append(call.inputs)
        for output in call.outputs:
            if output.datatype != "BYTES" and not self._runs[output.name].has_ended_before:
                self._runs[output.name].add(self._answer_in(output))
        if not all(map(self._is_constant, floats)):
            return
        largest = max(floats, key=lambda output: output.array.size)
        run = self._runs[largest.name]
        if monotonic_ns() >= run.report_at_ns and self._is_suspect(largest, call.outputs):
            run.report_at_ns = monotonic_ns() + _REPORT_EVERY_NS
            yield self._finding(largest, run.length)

    def _answer_in(self, output: ProducedTensor) -> Array:
        """Return one row if a batched output's are all equal, since requests differ in size."""
        array = output.array
        if not (self.state.signature.max_batch_size and array.ndim) or len(array) < 2:
            return array
        # Comparing the last row first spares most calls a pass over the whole batch.
        is_uniform = np.array_equal(array[0], array[-1]) and (array == array[0]).all()
        return array[:1] if is_uniform else array

    def _is_constant(self, output: ProducedTensor) -> bool:
        run = self._runs[output.name]
        return run.length >= _MIN_RUN and not run.has_ended_before

    def _is_suspect(self, output: ProducedTensor, outputs: Sequence[ProducedTensor]) -> bool:
        answer = self._answer_in(output)
        if not answer.size or has_nan(answer, output.datatype):  # NaN has a finding of its own.
            return False
        others = [other for other in outputs if other.datatype not in FLOAT_TYPES]
        if not all(map(self._is_constant, others)):
            # It may be a scale beside an image, or a mask of ones beside token IDs.
            return answer.size >= MIN_ELEMENTS and bool((answer != answer.flat[0]).any())
        # Zeros alone may come from dead weights, but a count or a -1 is put there on purpose.
        is_deliberate = len(outputs) > 1 or answer.min() == -1
        is_nothing_found = is_deliberate and all(_is_padding(each.array) for each in outputs)
        ranges = self._input_ranges()
        if (is_nothing_found or _is_label(answer, ranges)) and not self._unscaled_pixels(ranges):
            return self._runs[output.name].length >= _MIN_RUN_OF_A_LABEL
        return True

    def _input_ranges(self) -> list[ValueRange]:
        ranges = (
            value_range("input", name, [call[name] for call in self._inputs if name in call])
            for name in self._inputs[-1]
        )
        return list(filter(None, ranges))

    def _unscaled_pixels(self, ranges: Sequence[ValueRange]) -> str:
        """Name a floating-point input whose values run from about 0 to about 255, if one does."""
        declared = self.state.signature.inputs
        for each in ranges:
            is_float = each.tensor in declared and declared[each.tensor].datatype in FLOAT_TYPES
            if is_float and 0 <= each.low < 64 and 192 < each.high <= 255:
                return each.tensor
        return ""

    def _finding(self, output: ProducedTensor, calls: int) -> Finding:
        message = f"{output.subject} was identical in {calls:,} calls whose inputs differed"
        hint = (
            "check that the inputs are scaled as the model expects, that its weights were loaded, "
            "and that it does not return a stored answer; if this answer is right, mute the warning"
        )
        ranges = [] if self.reporter.limits.redact else self._input_ranges()
        named = ranges[:_MAX_NAMED_INPUTS]
        for each in named:
            low, high, mean = map(format_value, (each.low, each.high, each.mean))
            message += (
                f"; input `{each.tensor}` typically ranged from {low} to {high} (mean {mean})"
            )
        if pixels := self._unscaled_pixels(ranges):
            scaling = f"if `{pixels}` holds pixels, the model may expect them divided by 255"
            hint = f"{scaling}; if not, {hint}"
        return self.reporter.finding(
            CONSTANT_OUTPUT,
            message,
            hint,
            tensor=output.name,
            calls=calls,
            input_ranges={each.tensor: [each.low, each.high] for each in named} or None,
        )


def _is_label(answer: Array, input_ranges: Sequence[ValueRange]) -> bool:
    """Say whether an answer is one whole number, or a one-hot vector that was meant as one."""
    if answer.size == 1:
        return float(answer.item()).is_integer()
    if np.count_nonzero(answer) != 1 or answer.max() != 1:
        return False
    # Inputs that are far too large also make a softmax one-hot, which is the fault to be found.
    magnitudes = [max(-each.low, each.high) for each in input_ranges]
    return bool(magnitudes) and max(magnitudes) <= _MAX_SCALED_INPUT


def _is_padding(array: Array) -> bool:
    """Say whether a tensor holds only what a detector fills its unused places with."""
    return bool(((array == 0) | (array == -1)).all())

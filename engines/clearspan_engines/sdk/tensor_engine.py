"""The base of engines whose model is a function of tensors. It batches, times and reports."""

from collections.abc import Callable, Iterable
from itertools import accumulate, pairwise
from time import monotonic_ns
from typing import Any

import numpy as np

from ..findings.catalogue.devices import CPU_FALLBACK, OUT_OF_MEMORY
from ..findings.catalogue.lifecycles import EXECUTE_RAISED
from ..findings.catalogue.tensors import BATCH_ROWS_MISMATCH
from ..findings.catalogue.workers import LOAD_FAILED
from ..findings.finding import Fault, Finding
from ..protocol.events import RAGGED_BATCH, Event, span_event
from ..protocol.tensors import Array
from ..worker.context import WorkerContext
from ..worker.cuda import GpuStopwatch
from ..worker.device_faults import batch_shapes
from ..worker.engine import Engine
from ..worker.padding import pad_inputs, trim_index
from ..worker.places import summarize
from ..worker.state import NamedArray, WorkerCall
from .inspection import Flaw
from .parameters import ConfigParameters
from .ragged import RaggedBatching
from .reruns import RerunReporter

Arrays = dict[str, Array]

_PHASES = ("copy_in", "compute", "copy_out")


class TensorEngine(Engine):
    """Concatenates a batch, runs it in three phases, and splits the outputs among its calls.

    A subclass opens its model in its constructor, calls `record_device`, and defines `copy_in`,
    `compute` and `copy_out`. If it defines `initialize`, it calls this one first. If a batch fails,
    its requests are run again one by one, with no padding.
    """

    library = ""  # Messages call the library by this name.

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self.parameters = ConfigParameters(self.reporter)
        self._reruns = RerunReporter(self.reporter)
        self.ragged = RaggedBatching(self.load.config)
        self._device = "cpu"
        self._stopwatch: GpuStopwatch | None = None

    def initialize(self, config: dict[str, Any]) -> None:
        self.ragged = RaggedBatching(config)

    def copy_in(self, inputs: Arrays) -> Any:
        """Convert the batch's arrays to the library's tensors, on the model's device."""
        raise NotImplementedError

    def compute(self, inputs: Any, names: list[str]) -> Any:
        """Run the model on the result of `copy_in`. `names` are the outputs that are needed."""
        raise NotImplementedError

    def copy_out(self, results: Any, names: list[str]) -> list[Array]:
        """Convert the result of `compute` to arrays in host memory, in the order of `names`."""
        raise NotImplementedError

    def describe_error(self, error: Exception) -> tuple[str, str]:
        """Return a one-line summary of the library's exception, and a hint."""
        if isinstance(error, UnicodeDecodeError):
            return summarize(error), "send strings as UTF-8, and other bytes as a UINT8 tensor"
        return summarize(error), "check the inputs' values, and the sizes of their free dimensions"

    def execute(self, calls: list[WorkerCall]) -> None:
        if len(calls) == 1:
            self._run(calls, [calls[0].take_inputs(self.state.signature)])
            return
        # The batcher keeps shapes apart, unless the config calls an input ragged or optional.
        may_differ = self.ragged.flattened | self.state.signature.pad_values.keys()
        groups: dict[Any, tuple[list[WorkerCall], list[Arrays]]] = {}
        for call in calls:
            inputs = call.take_inputs(self.state.signature)
            layout = frozenset(
                (name, None if name in may_differ else array.shape[1:])
                for name, array in inputs.items()
            )
            members, arrays = groups.setdefault(layout if call.rows else call.id, ([], []))
            members.append(call)
            arrays.append(inputs)
        for members, arrays in groups.values():
            self._run(members, arrays)

    def record_device(self, gpu: int | None, stream: int = 0, **facts: Any) -> None:
        """Put in the load's trace where the model really runs and, on a GPU, start timing."""
        if gpu is not None:
            self._device = f"cuda:{gpu}"
            self._stopwatch = GpuStopwatch(gpu, len(_PHASES), stream)
        facts |= {"instance": self.load.instance, "device": self._device}
        self.reporter.note(Event(monotonic_ns(), "engine", {"library": self.library} | facts), ())

    def report_flaws(self, inspect: Callable[[], Iterable[Flaw]]) -> None:
        """Warn of what `inspect` finds in the model's file. A bug in it does not fail the load."""
        try:
            # Every instance opens the same file, so only the first one looks.
            if self.load.instance != f"{self.load.config['instance_group'][0]['name']}_0":
                return
            for flaw in inspect():
                self.reporter.report(flaw.finding(self.load.model, self.load.version, self.where))
        except Exception as error:
            self.reporter.report_bug(error)

    def fall_back(self, reason: str, hint: str, *, to_cpu: bool = True, **context: Any) -> None:
        """Warn that the model does not run as placed, or raise Fault under --require-gpu."""
        refused = to_cpu and self.reporter.limits.require_gpu
        message = (
            f"model `{self.reporter.model}` was placed on GPU {self.load.device_id}, but {reason}"
        )
        if to_cpu:
            message += ", and --require-gpu is set" if refused else ", so it runs on the CPU"
        finding = self.reporter.finding(CPU_FALLBACK, message, hint, **context)
        if refused:
            raise Fault(finding.with_severity("error"))
        self.reporter.report(finding)

    def load_fault(self, reason: str, hint: str, **context: Any) -> Fault:
        message = f"model `{self.reporter.model}` failed to load: {reason}"
        context["where"] = context.get("where") or self.where
        return Fault(self.reporter.finding(LOAD_FAILED, message, hint, **context))

    def unreadable_file_fault(self, error: Exception, hint: str) -> Fault:
        """Explain an exception that the library raised while opening the model's file."""
        fault = self.load_fault(f"{self.library} raised {self.describe_error(error)[0]}", hint)
        return Fault(self.reporter.blame(fault.finding, error, ()))

    def _run(self, calls: list[WorkerCall], inputs: list[Arrays]) -> bool:
        """Run these calls together, and answer them. Return whether that one run succeeded."""
        declared = self.state.signature.outputs
        names = list(
            dict.fromkeys(name for call in calls for name in call.requested_outputs or declared)
        )
        try:
            joined = self._join(calls, inputs)
            if self._stopwatch is None:
                outputs = self._run_on_cpu(calls, joined, names)
            else:
                outputs = self._run_on_gpu(self._stopwatch, calls, joined, names)
            # One request can make trimming or scattering fail. Both are checked before any answer
            # is sent, so that the batch's requests can still be run again one by one.
            self._check_trims(calls, names, outputs)
            scattered = self.ragged.scatter(self.state.signature, names, outputs, inputs)
        except Exception as error:
            finding = self._explain(error, calls)
        else:
            self._answer(calls, names, outputs, scattered)
            return True
        # One bad input must not fail its batch mates. A sequence's step may not be run twice.
        is_stateless = "sequence_batching" not in self.load.config
        if len(calls) > 1 and is_stateless and finding.code != OUT_OF_MEMORY.name:
            event = Event(monotonic_ns(), "batch_split", {"batch_size": len(calls)}, shared=True)
            self.reporter.note(event, tuple(call.id for call in calls))
            pairs = zip(calls, inputs, strict=True)
            succeeded = [call for call, arrays in pairs if self._run([call], [arrays])]
            self._reruns.record(finding, calls, succeeded)
        else:
            for call in calls:
                self.responder.fail(call, finding)
        return False

    def _join(self, calls: list[WorkerCall], inputs: list[Arrays]) -> Arrays:
        """Make the model's inputs from those of its requests."""
        ragged, signature = self.ragged, self.state.signature
        described = ragged.describe(inputs) if ragged.batch_inputs else {}
        if signature.pad_values:
            inputs = pad_inputs(signature, calls, inputs)
        if flattened := ragged.flattened:
            inputs = [
                {
                    name: array.ravel() if name in flattened else array
                    for name, array in each.items()
                }
                for each in inputs
            ]
            if len(calls) > 1:
                event = Event(monotonic_ns(), RAGGED_BATCH, {"batch_size": len(calls)}, shared=True)
                self.reporter.note(event, tuple(call.id for call in calls))
        if len(inputs) == 1:
            return inputs[0] | described
        joined = {name: np.concatenate([arrays[name] for arrays in inputs]) for name in inputs[0]}
        return joined | described

    def _check_trims(self, calls: list[WorkerCall], names: list[str], outputs: list[Array]) -> None:
        """Raise Fault if an output cannot be trimmed, while the calls can still run one by one."""
        signature = self.state.signature
        if signature.trims:
            for name, array in zip(names, outputs, strict=True):
                for call in calls if name in signature.trims else ():
                    trim_index(self.state, call, name, array.shape, may_be_cut=False)

    def _run_on_cpu(self, calls: list[WorkerCall], inputs: Arrays, names: list[str]) -> list[Array]:
        batch = calls[0].batch
        placed = self.copy_in(inputs)
        if not batch.returned_ns:  # This is the batch's first run.
            batch.called_ns = monotonic_ns()
        results = self.compute(placed, names)
        batch.returned_ns = monotonic_ns()
        return self.copy_out(results, names)

    def _run_on_gpu(
        self, watch: GpuStopwatch, calls: list[WorkerCall], inputs: Arrays, names: list[str]
    ) -> list[Array]:
        watch.start()
        placed = self.copy_in(inputs)
        watch.lap()
        results = self.compute(placed, names)
        watch.lap()
        outputs = self.copy_out(results, names)
        watch.lap()
        times_ns, batch = watch.read(), calls[0].batch
        if not batch.returned_ns:
            batch.called_ns = times_ns[1]
        batch.returned_ns = times_ns[2]
        ids, attributes = tuple(call.id for call in calls), {"clearspan.device": self._device}
        for phase, (start_ns, end_ns) in zip(_PHASES, pairwise(times_ns), strict=True):
            span = span_event(phase, start_ns, end_ns, attributes, shared=len(ids) > 1)
            self.reporter.note(span, ids)
        return outputs

    def _explain(self, error: Exception, calls: list[WorkerCall]) -> Finding:
        if isinstance(error, Fault):
            return error.finding
        summary, hint = self.describe_error(error)
        message = f"model `{self.reporter.model}` failed in {self.library} with {summary}"
        finding = self.reporter.finding(
            EXECUTE_RAISED, message, hint, where=self.where, input_shapes=batch_shapes(calls)
        )
        return self.reporter.blame(finding, error, calls)

    def _answer(
        self,
        calls: list[WorkerCall],
        names: list[str],
        outputs: list[Array],
        scattered: dict[str, list[Array]],
    ) -> None:
        if len(calls) == 1 and not scattered:
            self.responder.answer(calls[0], list(map(NamedArray, names, outputs)))
            return
        pairs = zip(names, outputs, strict=True)
        shares = [scattered.get(name) or self._split(name, array, calls) for name, array in pairs]
        for index, call in enumerate(calls):
            arrays = [parts[index] for parts in shares]
            self.responder.answer(call, list(map(NamedArray, names, arrays)))

    def _split(self, name: str, array: Array, calls: list[WorkerCall]) -> list[Array]:
        """Return each call's rows of an output."""
        if len(calls) == 1:
            return [array]
        bounds = [0, *accumulate(call.rows for call in calls)]
        self._check_rows(name, array, bounds[-1])
        return [array[start:stop] for start, stop in pairwise(bounds)]

    def _check_rows(self, name: str, array: Array, rows: int) -> None:
        """Refuse to split an output with the wrong rows, which would mix up the requests' data."""
        if array.shape[:1] != (rows,):
            finding = self.reporter.finding(
                BATCH_ROWS_MISMATCH,
                f"output `{name}` of model `{self.load.model}` has shape {list(array.shape)}, "
                f"so it cannot be split among a batch of {rows} rows",
                "export the model with the batch as this output's first dimension, or set "
                "`max_batch_size: 1`",
                tensor=name,
                actual_shape=array.shape,
                expected_rows=rows,
            )
            raise Fault(finding.with_status("INTERNAL"))

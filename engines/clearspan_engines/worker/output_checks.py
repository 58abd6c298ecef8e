"""Checks every response at its producer, where the array and the line that made it are at hand.

Each output is compared with the config, and then shown to the output detectors. An output that is
wrong but can be delivered gets a warning, because Triton would deliver it. The comparison, and the
choice of detectors, depend only on an output's name, type and shape, so both are cached.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from ..checks.mismatch import find_mismatch
from ..findings.catalogue import tensors as codes
from ..findings.finding import Fault, Finding, clip, name_list, near_match
from ..protocol.shared_memory import data_size
from ..protocol.signature import TensorSpec, fits, recast
from ..protocol.tensors import Shape, Tensor, datatype_of, to_bytes
from .detectors import OUTPUT_DETECTORS
from .detectors.base import OutputDetector, ProducedTensor
from .reporter import Reporter
from .state import NamedArray, WorkerCall, WorkerState
from .value_watcher import ValueWatcher

_MAX_CACHED_VERDICTS = 1024
_NAME = attrgetter("label")
_Detectors = tuple[OutputDetector, ...]
# A verdict is an output's datatype, its shape as clients see it, its detectors and any mismatch.
_Verdict = tuple[str, Shape, _Detectors, Finding | None]


class OutputChecker:
    """Validates a model's outputs against its config, and runs the output detectors on them."""

    def __init__(self, state: WorkerState, reporter: Reporter, values: ValueWatcher) -> None:
        self._state, self._reporter, self._model = state, reporter, reporter.model
        self._values = values
        self._max_bytes = reporter.limits.max_response_bytes
        self._cached_verdict = lru_cache(_MAX_CACHED_VERDICTS)(self._validate)
        self._shared_detectors = cache(self._make_detectors)

    def check(
        self, call: WorkerCall, outputs: Sequence[NamedArray], warnings: list[Finding]
    ) -> list[Tensor]:
        """Return the requested outputs, and add to `warnings`. Raise Fault if they cannot be sent.

        The data of each tensor is still the model's array, unless its type is BYTES.
        """
        declared, requested = self._state.signature.outputs, call.requested_outputs
        tensors = []
        total_bytes = 0
        if len(outputs) > 1 and len(set(map(_NAME, outputs))) < len(outputs):
            outputs = self._first_of_each_name(outputs, warnings)
        for output in outputs:
            name, array = output.label, output.array
            if name not in declared:
                if misnamed := self._check_spelling(name, outputs, requested):
                    warnings.append(self._attribute(misnamed, output))
                continue
            if requested and name not in requested:
                continue
            verdict = self._cached_verdict(name, array.dtype, array.shape, call.rows)
            datatype, shape, detectors, mismatch = verdict
            if mismatch is not None:
                if mismatch.severity == "error":
                    raise Fault(self._attribute(mismatch, output))
                warnings.append(self._attribute(mismatch, output))
            data: Any = array
            size = array.nbytes
            if datatype == "BYTES":
                data = to_bytes(array, datatype)
                size = len(data)
            total_bytes += size
            if total_bytes > self._max_bytes:
                raise Fault(self._attribute(self._too_large(output, total_bytes), output))
            tensors.append(Tensor(name, datatype, shape, data))
            if (of_stream := call.stream_detectors) is not None:
                detectors = of_stream.get((name, datatype)) or of_stream.setdefault(
                    (name, datatype), detectors + self._make_detectors(datatype, streams_only=True)
                )
            if not detectors:
                continue
            produced = ProducedTensor(name, datatype, array, size, self._model)
            try:
                for detector in detectors:
                    if finding := detector.inspect(produced):
                        warnings.append(self._attribute(finding, output))
            except Fault as fault:
                raise Fault(self._attribute(fault.finding, output)) from None
            except Exception as error:  # A detector's bug is not the model's, nor the request's.
                self._reporter.report_bug(error)
        if call.id in self._values.sampled:
            warnings += self._show_values(call, outputs, tensors)
        return tensors

    def check_bls_input(self, given: NamedArray, tensor: Tensor, callee: str) -> Iterator[Finding]:
        """Run the detectors on a tensor that the model made for another. None can refuse it."""
        name, datatype, size = tensor.name, tensor.datatype, data_size(tensor.data)
        produced = ProducedTensor(name, datatype, given.array, size, self._model, callee)
        for detector in self._shared_detectors(datatype):
            try:
                finding = detector.inspect(produced)
            except Fault as fault:
                finding = fault.finding
            except Exception as error:
                self._reporter.report_bug(error)
                continue
            if finding:
                yield self._attribute(finding, given)

    def _first_of_each_name(
        self, outputs: Sequence[NamedArray], warnings: list[Finding]
    ) -> list[NamedArray]:
        """Drop the repeats of a name, as Triton does, and warn of each declared one."""
        by_name: dict[str, list[NamedArray]] = defaultdict(list)
        for output in outputs:
            by_name[output.label].append(output)
        for name, repeats in by_name.items():
            if len(repeats) > 1 and name in self._state.signature.outputs:
                problem = (
                    f"appears {len(repeats)} times in one response, and only the first is sent"
                )
                finding = codes.OUTPUT_DUPLICATED(
                    self._about(name, problem),
                    "join the tensors into one, give each an output of its own, or send each in "
                    "its own response from a decoupled model",
                    actual_shapes=[output.array.shape for output in repeats],
                )
                warnings.append(self._attribute(finding, repeats[1]))
        return [repeats[0] for repeats in by_name.values()]

    def _show_values(
        self, call: WorkerCall, outputs: Sequence[NamedArray], tensors: Sequence[Tensor]
    ) -> Iterator[Finding]:
        """Give the value watcher a sampled call's response, and point its findings at a line."""
        by_name = {output.label: output for output in outputs}
        produced = [
            ProducedTensor(each.name, each.datatype, by_name[each.name].array, model=self._model)
            for each in tensors
        ]
        for finding in self._values.take_outputs(call.id, produced):
            output = by_name.get(finding.context.get("tensor", ""))
            yield self._attribute(finding, output) if output else finding

    def _make_detectors(self, datatype: str, streams_only: bool = False) -> _Detectors:
        return tuple(
            kind(self._reporter.limits)
            for kind in OUTPUT_DETECTORS
            if datatype in kind.datatypes and kind.streams_only == streams_only
        )

    def _validate(self, name: str, dtype: Any, shape: Shape, rows: int) -> _Verdict:
        spec = self._state.signature.outputs[name]
        datatype = datatype_of(dtype)
        if datatype is None:
            problem = f"has the numpy type {dtype}, which the protocol cannot carry"
            hint = f"convert it to {spec.datatype}"
            return "", shape, (), codes.DTYPE_MISMATCH(self._about(name, problem), hint)
        if datatype == "UINT16" and spec.datatype == "BF16":
            datatype = "BF16"

        pattern = spec.shape
        if spec.reshape is not None and (fits(shape, spec.reshape) or not fits(shape, pattern)):
            pattern = spec.reshape
        mismatch = self._compare(spec, pattern, datatype, shape, rows)
        if fits(shape, pattern):
            shape = recast(shape, pattern, spec.shape)
        elif spec.reshape is not None:
            shape = _as_declared(shape, spec.shape, rows)
        return datatype, shape, self._shared_detectors(datatype), mismatch

    def _compare(
        self, spec: TensorSpec, pattern: Shape, datatype: str, shape: Shape, rows: int
    ) -> Finding | None:
        batched = self._state.signature.max_batch_size > 0
        if mismatch := find_mismatch(spec, pattern, batched, datatype, shape):
            problem = f"is {mismatch.actual}, but its config declares {mismatch.expected}"
            hint = f"make `{self._model}` {mismatch.remedy}, or change {spec.where}"
            finding = mismatch.code(self._about(spec.name, problem), hint, **mismatch.context)
            # `reshape` cannot be applied to another number of bytes. All else can be delivered.
            if spec.reshape is not None and mismatch.code is codes.BYTE_SIZE_MISMATCH:
                return finding
            return finding.with_severity("warning")
        # A stream may answer a request of several rows a row at a time.
        if batched and shape[0] != rows and not self._state.signature.decoupled:
            problem = (
                f"has shape {list(shape)}, so {shape[0]} batch rows, but its request has {rows}"
            )
            return codes.BATCH_ROWS_MISMATCH(
                self._about(spec.name, problem),
                "give each request the rows that belong to it, in the first dimension",
                actual_shape=shape,
                expected_rows=rows,
            ).with_severity("warning")
        return None

    def _check_spelling(
        self, extra: str, outputs: Sequence[NamedArray], requested: Collection[str]
    ) -> Finding | None:
        """Warn of an undeclared output only if it seems to stand in for one that is missing."""
        declared, decoupled = self._state.signature.outputs, self._state.signature.decoupled
        sent = {output.label for output in outputs}
        missing = [name for name in requested or declared if name not in sent]
        meant = near_match(extra, missing)
        # A stream's responses need not all have the same outputs.
        if meant or (missing and (sent.isdisjoint(declared) or not decoupled)):
            meant = meant or missing[0]
            problem = f"is not in its config and was dropped, while {name_list(missing)} is missing"
            hint = f"name it `{meant}`, or change {declared[meant].where}"
            return codes.OUTPUT_UNDECLARED(self._about(extra, problem), hint, near_match=meant)
        return None

    def _too_large(self, output: NamedArray, size: int) -> Finding:
        problem = f"brings its response to {size} bytes, past the limit of {self._max_bytes}"
        return codes.RESPONSE_TOO_LARGE(
            self._about(output.label, problem),
            "stop the growth in the model or, if the size is meant, raise --max-response-bytes",
            actual_bytes=size,
            actual_shape=output.array.shape,
            setting="--max-response-bytes",
            limit=self._max_bytes,
        )

    def _about(self, name: str, problem: str) -> str:
        return f"output `{name}` of model `{self._model}` {problem}"

    def _attribute(self, finding: Finding, output: NamedArray) -> Finding:
        """Return a copy that blames this model and its line. The client is never at fault."""
        names = {"model": self._model, "version": self._reporter.load.version}
        context = {**names, "tensor": clip(output.label, 500), **finding.context}
        finding = replace(finding, status="INTERNAL", context=context)
        return self._reporter.places.point(finding, output.made_at)


def _as_declared(shape: Shape, declared: Shape, rows: int) -> Shape:
    """Return the declared shape if the bytes can fill it, as Triton does under `reshape`."""
    if rows:
        declared = (rows, *declared[1:])
    return declared if -1 not in declared and math.prod(declared) == math.prod(shape) else shape

"""Checks every response at its producer, where the array and the line that made it are at hand."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from ..checks.growth import SizeSeries
from ..checks.mismatch import find_mismatch
from ..findings.catalogue import tensors as codes
from ..findings.finding import Code, Fault, Finding, name_list, near_match
from ..findings.places import Place
from ..protocol.frames import Limits
from ..protocol.signature import Signature, TensorSpec, fits, recast
from ..protocol.tensors import FLOAT_TYPES, Array, Shape, Tensor, datatype_of, has_nan, to_bytes
from .places import Places

_MAX_REMEMBERED_SHAPES = 1024
_MAX_LOST_BYTES = 16


class NamedArray:
    """An output as an engine hands it over."""

    __slots__ = ("array", "label", "made_at")

    def __init__(self, label: str, array: Array, made_at: Place | None = None) -> None:
        self.label = label
        self.array = array
        self.made_at = made_at


class _Verdict(NamedTuple):
    datatype: str
    shape: Shape  # as the client sees it


class OutputChecker:
    def __init__(self, signature: Signature, limits: Limits, places: Places) -> None:
        self._signature = signature
        self._limits = limits
        self._places = places
        self._known_good: dict[tuple[Any, ...], _Verdict] = {}

    def check(
        self,
        outputs: Sequence[NamedArray],
        wanted: Collection[str],
        rows: int,
        series: dict[str, SizeSeries] | None,
        warnings: list[Finding],
    ) -> list[Tensor]:
        """The wanted outputs, their data still the model's arrays unless they are BYTES.

        What can be delivered is, with `warnings`. Anything else raises Fault.
        """
        declared = self._signature.outputs
        tensors = []
        total_bytes = 0
        for output in outputs:
            name, array = output.label, output.array
            if name not in declared:
                self._check_spelling(output, outputs, wanted, warnings)
                continue
            if wanted and name not in wanted:
                continue
            key = (name, array.dtype, array.shape, rows)
            datatype, shape = self._known_good.get(key) or self._judge(output, rows, key, warnings)
            data: Any = array
            size = array.nbytes
            if datatype == "BYTES":
                data = to_bytes(array, datatype)
                size = len(data)
                if array.dtype.kind == "S" and (loss := self._lost_zeros(output)):
                    warnings.append(loss)
            total_bytes += size
            if total_bytes > self._limits.max_response_bytes:
                limit = self._limits.max_response_bytes
                raise self._too_large(output, total_bytes, "--max-response-bytes", limit)
            if series is not None:
                self._check_growth(output, size, series, warnings)
            if datatype in FLOAT_TYPES and has_nan(array, datatype):
                warnings.append(self._nan(output))
            tensors.append(Tensor(name, datatype, shape, data))
        return tensors

    def check_call_input(self, given: NamedArray, datatype: str, callee: str) -> Iterator[Finding]:
        """What a model hands to another is its product too."""
        subject = f"tensor `{given.label}`, which model `{self._signature.model}` gave `{callee}`,"
        if given.array.dtype.kind == "S" and (loss := self._lost_zeros(given, subject)):
            yield loss
        if datatype in FLOAT_TYPES and has_nan(given.array, datatype):
            yield self._nan(given, subject)

    def _judge(
        self, output: NamedArray, rows: int, key: tuple[Any, ...], warnings: list[Finding]
    ) -> _Verdict:
        spec = self._signature.outputs[output.label]
        shape = output.array.shape
        datatype = datatype_of(output.array.dtype)
        if datatype is None:
            message = f"has the numpy type {output.array.dtype}, which the protocol cannot carry"
            hint = f"convert it to {spec.datatype}"
            raise Fault(self._finding(codes.DTYPE_MISMATCH, output, message, hint))
        if datatype == "UINT16" and spec.datatype == "BF16":
            datatype = "BF16"

        pattern = spec.shape
        if spec.reshape is not None and (fits(shape, spec.reshape) or not fits(shape, pattern)):
            pattern = spec.reshape
        fault = self._compare(output, spec, pattern, datatype, rows)
        if fault is not None and fault.severity == "error":
            raise Fault(fault)
        if fits(shape, pattern):
            shape = recast(shape, pattern, spec.shape)
        elif spec.reshape is not None:
            shape = _as_declared(shape, spec.shape, rows)
        verdict = _Verdict(datatype, shape)
        if fault is not None:
            warnings.append(fault)
        else:
            if len(self._known_good) >= _MAX_REMEMBERED_SHAPES:
                self._known_good.clear()
            self._known_good[key] = verdict
        return verdict

    def _compare(
        self, output: NamedArray, spec: TensorSpec, pattern: Shape, datatype: str, rows: int
    ) -> Finding | None:
        shape = output.array.shape
        batched = self._signature.max_batch_size > 0
        if mismatch := find_mismatch(spec, pattern, batched, datatype, shape):
            finding = self._finding(
                mismatch.code,
                output,
                f"is {mismatch.actual}, but its config declares {mismatch.expected}",
                f"make `{self._signature.model}` {mismatch.remedy}, or change {spec.where}",
                **mismatch.context,
            )
            # `reshape` cannot be applied to another number of bytes. All else is deliverable.
            if spec.reshape is None or mismatch.code is not codes.BYTE_SIZE_MISMATCH:
                finding.severity = "warning"
            return finding
        # A stream may answer a request of several rows a row at a time.
        if batched and shape[0] != rows and not self._signature.decoupled:
            finding = self._finding(
                codes.BATCH_ROWS_MISMATCH,
                output,
                f"has shape {list(shape)}, so {shape[0]} batch rows, but its request has {rows}",
                "give each request the rows that belong to it, in the first dimension",
                actual_shape=shape,
                expected_rows=rows,
            )
            finding.severity = "warning"
            return finding
        return None

    def _check_spelling(
        self,
        stray: NamedArray,
        outputs: Sequence[NamedArray],
        wanted: Collection[str],
        warnings: list[Finding],
    ) -> None:
        """An extra output is harmless, unless it seems to stand in for one that is missing."""
        declared = self._signature.outputs
        sent = {output.label for output in outputs}
        missing = [name for name in wanted or declared if name not in sent]
        meant = near_match(stray.label, missing)
        # A stream's responses need not all have the same outputs.
        if meant or (missing and (sent.isdisjoint(declared) or not self._signature.decoupled)):
            meant = meant or missing[0]
            message = f"is not in its config and was dropped, while {name_list(missing)} is missing"
            hint = f"name it `{meant}`, or change {declared[meant].where}"
            warnings.append(
                self._finding(codes.OUTPUT_UNDECLARED, stray, message, hint, near_match=meant)
            )

    def _lost_zeros(self, output: NamedArray, subject: str = "") -> Finding | None:
        element, width = _stripped_element(output.array), output.array.itemsize
        if element is None:
            return None
        return self._finding(
            codes.BYTES_TRUNCATED,
            output,
            f"is binary data in a fixed-width S{width} array, which strips trailing zero bytes: "
            f"{len(element)} of {width} are left",
            "build the array with `dtype=object`",
            subject,
            expected_bytes=width,
            actual_bytes=len(element),
        )

    def _check_growth(
        self, output: NamedArray, size: int, series: dict[str, SizeSeries], warnings: list[Finding]
    ) -> None:
        history = series.get(output.label) or series.setdefault(output.label, SizeSeries())
        if history.add(size):
            model, version = self._signature.model, self._signature.version
            finding = history.finding(model, output.label, version=version)
            warnings.append(self._places.point(finding, output.made_at))
        limit = self._limits.max_runaway_bytes
        if size > limit and history.still_growing:
            raise self._too_large(output, size, "--max-runaway-bytes", limit, list(history.sizes))

    def _too_large(
        self, output: NamedArray, size: int, flag: str, limit: int, sizes: list[int] | None = None
    ) -> Fault:
        verb = "kept growing, to" if sizes else "brings its response to"
        return Fault(
            self._finding(
                codes.RESPONSE_TOO_LARGE,
                output,
                f"{verb} {size} bytes, past the limit of {limit}",
                f"stop the growth in the model or, if the size is meant, raise {flag}",
                actual_bytes=size,
                actual_shape=output.array.shape,
                setting=flag,
                limit=limit,
                sizes_bytes=sizes,
            )
        )

    def _nan(self, output: NamedArray, subject: str = "") -> Finding:
        return self._finding(
            codes.NAN_OUTPUT,
            output,
            "holds NaN, although none of the model's inputs does",
            "look for an overflow, 0/0, or the log or root of a negative number",
            subject,
            actual_shape=output.array.shape,
        )

    def _finding(
        self,
        code: Code,
        output: NamedArray,
        predicate: str,
        hint: str,
        subject: str = "",
        /,
        **context: Any,
    ) -> Finding:
        model, version = self._signature.model, self._signature.version
        subject = subject or f"output `{output.label}` of model `{model}`"
        message = f"{subject} {predicate}"
        finding = code(message, hint, model=model, version=version, tensor=output.label, **context)
        finding.status = "INTERNAL"
        return self._places.point(finding, output.made_at)


def _as_declared(shape: Shape, declared: Shape, rows: int) -> Shape:
    """Under `reshape`, Triton gives clients the declared shape whenever the bytes can fill it."""
    if rows:
        declared = (rows, *declared[1:])
    return declared if -1 not in declared and math.prod(declared) == math.prod(shape) else shape


def _stripped_element(array: Array) -> bytes | None:
    """An element of an `S` array that seems to have lost zeros. Padding after text is no loss."""
    elements: list[bytes] = array.ravel().tolist()
    longest = max(elements, key=len, default=b"")
    if len(longest) < array.itemsize:
        return longest if _looks_binary(longest) else None
    # Beside a whole element, a short one may be short by nature: a token, or an encoded image.
    # Packed numbers have zero bytes inside, are of one size, and end in no common marker.
    short = [item for item in elements if 0 < array.itemsize - len(item) <= _MAX_LOST_BYTES]
    is_packed = any(b"\0" in item for item in elements) and len({e[-1:] for e in elements}) > 1
    return next(filter(None, short), None) if is_packed else None


def _looks_binary(data: bytes) -> bool:
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return True
    return any(character < " " and not character.isspace() for character in text)

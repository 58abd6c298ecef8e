"""Checks a request against a model's signature, and blames whoever made a tensor that is wrong."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from clearspan_engines.checks.mismatch import find_mismatch
from clearspan_engines.findings.catalogue import requests as codes
from clearspan_engines.findings.catalogue import tensors as tensor_codes
from clearspan_engines.findings.finding import Code, Fault, name_list, near_match
from clearspan_engines.protocol.signature import Signature, TensorSpec, fits
from clearspan_engines.protocol.tensors import byte_size, describe

from ..tracing.records import Source, TensorFact
from .sequence_inputs import sequence_hint


def validate_inputs(
    signature: Signature,
    inputs: Sequence[TensorFact],
    outputs: Sequence[str],
    sources: Mapping[str, Source],
) -> int:
    """Return the request's rows, or 1 if the model does not batch. Raises Fault if it is invalid.

    If the request is a step of an ensemble, `sources` says which earlier step made each input.
    """
    validator = _Validator(signature, sources)
    validator.check_names(inputs, outputs)
    for fact in inputs:
        validator.check_tensor(signature.inputs[fact[0]], fact)
    return validator.count_rows(inputs) if signature.max_batch_size and inputs else 1


class _Validator:
    def __init__(self, signature: Signature, sources: Mapping[str, Source]) -> None:
        self._signature = signature
        self._model = signature.model
        self._sources = {name: source for name, source in sources.items() if source.model}

    def check_names(self, inputs: Sequence[TensorFact], outputs: Sequence[str]) -> None:
        declared = self._signature.inputs
        given: set[str] = set()
        for name, *_ in inputs:
            if name not in declared:
                raise self._unknown("input", name, declared, [fact[0] for fact in inputs])
            if name in given:
                message = f"the request to model `{self._model}` gives input `{name}` twice"
                raise self._refuse(codes.MALFORMED_REQUEST, message, "send it once", tensor=name)
            given.add(name)
        for name in outputs:
            if name not in self._signature.outputs:
                raise self._unknown("output", name, self._signature.outputs, outputs)
        missing = [s for s in declared.values() if s.name not in given and not s.optional]
        if missing:
            raise self._missing(missing)

    def check_tensor(self, spec: TensorSpec, fact: TensorFact) -> None:
        name, datatype, shape, size = fact
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**56:
            message = f"input `{name}` of model `{self._model}` has the impossible shape"
            hint = "give the tensor's real sizes; -1 belongs only in a config"
            raise self._refuse(codes.INPUT_MISMATCH, f"{message} {list(shape)}", hint, tensor=name)
        batched = self._signature.max_batch_size > 0
        if mismatch := find_mismatch(spec, spec.shape, batched, datatype, shape):
            if source := self._sources.get(name):
                raise self._blame(
                    mismatch.code,
                    source,
                    f"as {mismatch.actual}, but step `{self._model}` needs {mismatch.expected} "
                    f"for its input `{name}`",
                    f"make `{source.model}` {mismatch.remedy}, or change {spec.where}",
                    **mismatch.context,
                )
            hint = f"send {spec}" + (", where -1 is any size" if -1 in spec.shape else "")
            if batched and fits(shape, spec.shape[1:]):
                hint = f"the model batches, so add a first dimension for the rows: {[1, *shape]}"
            elif not batched and shape[:1] == (1,) and fits(shape[1:], spec.shape):
                hint += "; `max_batch_size` is 0, so there is no batch dimension"
            raise self._refuse(
                codes.INPUT_MISMATCH,
                f"input `{name}` is {describe(datatype, shape)}, but model `{self._model}` "
                f"expects {spec}" + (", batch dimension first" if batched else ""),
                hint,
                tensor=name,
                **mismatch.context,
            )
        expected = byte_size(datatype, shape)
        if expected is not None and size != expected:
            raise self._refuse(
                tensor_codes.BYTE_SIZE_MISMATCH,
                f"the client sent {size} bytes for input `{name}` of model `{self._model}`, but "
                f"{describe(datatype, shape)} takes {expected} bytes",
                "check that the array's dtype and shape are the ones that the request declares",
                tensor=name,
                expected_bytes=expected,
                actual_bytes=size,
            )

    def count_rows(self, inputs: Sequence[TensorFact]) -> int:
        # An input from the client is likelier than a step's output to have the right number.
        first_name, _, first_shape, _ = min(inputs, key=lambda fact: fact[0] in self._sources)
        rows, limit = first_shape[0], self._signature.max_batch_size
        for name, _, shape, _ in inputs:
            if shape[0] != rows:
                problem = f"while `{first_name}` has {rows}"
                hint = "give all inputs the same first dimension"
            elif not 1 <= rows <= limit:
                problem = f"but takes 1 to {limit} (`max_batch_size`)"
                hint = "split the request, or raise `max_batch_size`" if rows else "send a row"
            else:
                continue
            given = f"gets {shape[0]} batch rows in input `{name}`, {problem}"
            context = {"actual_shape": shape, "max_batch_size": limit}
            if source := self._sources.get(name):
                predicate = f"with shape {list(shape)}, so step `{self._model}` {given}"
                code = tensor_codes.BATCH_ROWS_MISMATCH
                raise self._blame(code, source, predicate, hint, **context)
            message = f"model `{self._model}` {given}"
            raise self._refuse(codes.INPUT_MISMATCH, message, hint, tensor=name, **context)
        return rows

    def _unknown(
        self, kind: str, name: str, declared: Mapping[str, TensorSpec], named: Sequence[str]
    ) -> Fault:
        # A tensor that the request already has under its right name cannot be the one meant.
        unused = [each for each in declared if each not in named]
        meant = near_match(name, unused)
        if kind == "input" and (control := sequence_hint(self._signature, name, meant)):
            hint, meant = control, None
        elif meant:
            hint = f"did you mean `{meant}`?"
        elif unused:
            hint = f"use the model's own names, which GET /v2/models/{self._model} lists too"
        else:
            hint = f"leave it out, or declare it as an `{kind}` in the model's config"
        return self._refuse(
            codes.UNKNOWN_TENSOR,
            f"model `{self._model}` has no {kind} `{name[:200]}`; it has {name_list(declared)}",
            hint,
            requested=name,
            near_match=meant,
        )

    def _missing(self, missing: list[TensorSpec]) -> Fault:
        spec = missing[0]
        if source := self._sources.get(spec.name):
            return self._blame(
                tensor_codes.OUTPUT_MISSING,
                source,
                f"out, but step `{self._model}` requires it as its input `{spec.name}`",
                f"make `{source.model}` send it every time, with zero elements if need be, or "
                f"mark the input `optional: true` at {spec.where}",
                declared_at=spec.where,
            )
        return self._refuse(
            codes.INPUT_MISSING,
            f"the request to model `{self._model}` lacks {name_list(s.name for s in missing)}",
            f"add the input `{spec.name}` as {spec}",
            tensor=spec.name,
            declared_at=spec.where,
        )

    def _refuse(self, code: Code, message: str, hint: str, **context: Any) -> Fault:
        """Make the fault for a mistake of the caller's."""
        version = self._signature.version
        return Fault(code(message, hint, model=self._model, version=version, **context))

    def _blame(
        self, code: Code, source: Source, predicate: str, hint: str, **context: Any
    ) -> Fault:
        """Make the fault for a mistake of an earlier step's. `predicate` completes the message."""
        verb = "left" if code is tensor_codes.OUTPUT_MISSING else "produced"
        message = f"step `{source.model}` {verb} `{source.tensor}` {predicate}"
        finding = code(
            message, hint, model=source.model, tensor=source.tensor, consumer=self._model, **context
        )
        return Fault(finding.with_status("INTERNAL"))  # The client did nothing wrong.

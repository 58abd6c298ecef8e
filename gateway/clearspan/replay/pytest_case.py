"""Writes a `Reproduction` as a pytest module. Small tensors stand in it, and the rest beside it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from clearspan_engines.findings.catalogue.requests import UNARY_CALL_TO_STREAM
from clearspan_engines.findings.finding import clip
from clearspan_engines.protocol.frames import SEQUENCE_END
from clearspan_engines.protocol.tensors import Tensor

from .. import wording
from ..storage.captures import CapturedCall
from .python_source import (
    LINE_COLUMNS,
    Bracketed,
    Code,
    around,
    array_literal,
    call,
    comment,
    dict_of,
    lines_of,
    list_of,
    literal,
)
from .reproduction import Reproduction

_MAX_FAULT_CHARS = 600
_MAX_NAME_CHARS = 40
_BODY = " " * 4


@dataclass(frozen=True)
class PytestCase:
    """A test module, and the tensors for the .npz file of the same name, if it needs one."""

    source: str
    data: dict[str, Tensor]


def case_name(plan: Reproduction) -> str:
    """Name the test, which is also its file's default name."""
    model = re.sub(r"[^a-z0-9]+", "_", plan.own.model.lower())[:_MAX_NAME_CHARS].strip("_")
    id = re.sub(r"[^a-z0-9]", "", wording.short_id(plan.capture.span_id))
    return "_".join(filter(None, ("test", model, id)))


def write_case(plan: Reproduction, repository: str) -> PytestCase:
    """`repository` is the path to the models from the test's folder."""
    writer = _CaseWriter(plan)
    return PytestCase(writer.module(repository), writer.data)


class _CaseWriter:
    """Writes the parts of one test, and notes what they need to have imported or loaded."""

    def __init__(self, plan: Reproduction) -> None:
        self._plan = plan
        self.data: dict[str, Tensor] = {}
        self._uses_numpy = False
        self._kit = {"serve_repository" if plan.served else "load_model"}
        self._helpers: set[str] = set()

    def module(self, repository: str) -> str:
        constants = [line for each in self._constants() for line in lines_of(each)]
        test = [f"def {case_name(self._plan)}():", *self._explanation(), *self._body()]
        paths = [f"MODELS = Path(__file__).resolve().parent / {literal(repository)}"]
        if self.data:
            self._helpers.add("load_tensors")
            paths.append('DATA = load_tensors(Path(__file__).with_suffix(".npz"))')
        imports = ["from pathlib import Path", ""]
        if self._plan.served and self._plan.batch:
            imports.insert(0, "from concurrent.futures import ThreadPoolExecutor")
        imports += ["import numpy as np", ""] if self._uses_numpy else []
        imports.append(f"from clearspan.testing import {', '.join(sorted(self._kit))}")
        if self._helpers:
            helpers = ", ".join(sorted(self._helpers))
            imports.append(f"from clearspan.testing.captures import {helpers}")
        title = '"""A captured request, as a test. `clearspan make-test` wrote it."""'
        return "\n".join([title, "", *imports, "", *paths, "", *constants, "", "", *test, ""])

    def _constants(self) -> Iterator[Code]:
        plan, own = self._plan, self._plan.own
        yield around("INPUTS = ", self._tensors("inputs", own.inputs))
        if plan.batch:
            members = (
                "INPUTS" if each is own else self._tensors(f"batch/{number}", each.inputs)
                for number, each in enumerate(plan.batch)
            )
            yield around("BATCH = ", list_of(members))
        if plan.stand_ins:
            stand_ins = {name: self._stand_in(name, each) for name, each in plan.stand_ins.items()}
            yield around("STAND_INS = ", dict_of(stand_ins))
        if plan.compares_outputs:
            yield around("EXPECTED = ", self._answer("expected", own, is_stream=own.decoupled))

    def _explanation(self) -> Iterator[str]:
        plan = self._plan
        if plan.fault:
            texts = [
                f"Request {plan.capture.span_id} had {clip(plan.fault, _MAX_FAULT_CHARS)}",
                "",
                "Any finding raises FindingError. If the right fix is to refuse this request, "
                "expect that with `pytest.raises`.",
            ]
        else:
            texts = [f"This call was healthy in request {plan.capture.span_id}."]
        for text in (*texts, *(f"Note: {note}." for note in plan.notes)):
            yield from comment(text, _BODY) or [f"{_BODY}#"]

    def _body(self) -> Iterator[str]:
        plan = self._plan
        indent = _BODY * 2
        if plan.is_stateful and not plan.served:
            sequence = f"model.sequence({literal(plan.own.options.sequence_id)}) as sequence"
            opening: Code = Bracketed("(", [self._opening(), sequence], ")")
            flat = str(opening)[1:-1]
            opening = flat if len(f"{_BODY}with {flat}:") <= LINE_COLUMNS else opening
        else:
            opening = self._opening()
        yield from lines_of(around("with ", opening, ":"), _BODY)
        for number, earlier in enumerate(plan.earlier):
            inputs = self._tensors(f"earlier/{number}", earlier.inputs)
            yield from lines_of(self._request(earlier, inputs, is_first=not number), indent)
        if plan.batch:
            yield from self._served_batch() if plan.served else self._batch()
        else:
            request = self._request(plan.own, "INPUTS", is_first=not plan.earlier)
            target = "outputs = " if plan.compares_outputs else ""
            yield from lines_of(around(target, request), indent)
        if not plan.compares_outputs:
            return
        tensors = (tensor for outputs in plan.own.responses or () for tensor in outputs)
        bf16 = sorted({tensor.name for tensor in tensors if tensor.datatype == "BF16"})
        self._helpers.add("assert_outputs_match")
        yield ""
        check = call("assert_outputs_match", "outputs", "EXPECTED", bf16=_names(bf16))
        yield from lines_of(check, _BODY)

    def _opening(self) -> Code:
        plan = self._plan
        if plan.served:
            name = plan.capture.config_name
            flags = _names([f"--model-config-name={name}"] if name else [])
            serving = call(
                "serve_repository",
                "MODELS",
                models=_names(plan.served),
                flags=flags,
                allow=_names(plan.allowed),
            )
            return around("", serving, " as server")
        loading = call(
            "load_model",
            f"MODELS / {literal(plan.own.model)}",
            version=None if plan.version is None else literal(plan.version),
            models="STAND_INS" if plan.stand_ins else None,
            allow=_names(plan.allowed),
        )
        return around("", loading, " as model")

    def _request(self, sent: CapturedCall, inputs: Code, *, is_first: bool) -> Code:
        plan, options = self._plan, sent.options
        streams = sent.decoupled and sent.error != UNARY_CALL_TO_STREAM.name
        method = "stream" if streams else "infer"
        parameters = _parameters(options.parameters or {})
        request_id = literal(options.id) if options.id else None
        end = "True" if plan.is_stateful and options.flags & SEQUENCE_END else None
        if plan.served:
            return call(
                f"server.{method}",
                literal(sent.model),
                inputs,
                version=None if plan.version is None else literal(plan.version),
                outputs=_names(sent.outputs),
                parameters=parameters,
                request_id=request_id,
                sequence_id=literal(options.sequence_id) if plan.is_stateful else None,
                sequence_start="True" if plan.is_stateful and is_first else None,
                sequence_end=end,
            )
        request = call(
            f"{'sequence' if plan.is_stateful else 'model'}.{method}",
            inputs,
            end=end,
            outputs=_names(sent.outputs),
            parameters=parameters,
            request_id=request_id,
        )
        return call("list", request) if streams else request

    def _batch(self) -> Iterator[str]:
        batch = self._plan.batch
        parameters = [_parameters(each.options.parameters or {}) for each in batch]
        is_uniform = all(each.outputs == batch[0].outputs for each in batch)
        request = call(
            "results = model.infer_batch",
            "BATCH",
            outputs=_names(batch[0].outputs) if is_uniform else None,
            parameters=list_of(each or "None" for each in parameters) if any(parameters) else None,
            return_errors="True",
        )
        yield from lines_of(request, _BODY * 2)
        own = next(number for number, each in enumerate(batch) if each is self._plan.own)
        self._kit.add("FindingError")
        yield from comment("Its batch mates may deserve an error, so only it is judged.", _BODY * 2)
        yield f"{_BODY * 2}outputs = results[{own}]"
        yield f"{_BODY * 2}if isinstance(outputs, FindingError):"
        yield f"{_BODY * 3}raise outputs"

    def _served_batch(self) -> Iterator[str]:
        plan = self._plan
        yield from comment("These are sent together, so that they can share a batch.", _BODY * 2)
        yield f"{_BODY * 2}pool = ThreadPoolExecutor(len(BATCH))"
        for number, each in enumerate(plan.batch):
            request = self._request(each, f"BATCH[{number}]", is_first=True)
            assert isinstance(request, Bracketed)
            submit = call("pool.submit", request.opening.removesuffix("("), *request.items)
            yield from lines_of(around("own = " if each is plan.own else "", submit), _BODY * 2)
        yield f"{_BODY * 2}pool.shutdown()"
        yield f"{_BODY * 2}own.result()"

    def _stand_in(self, model: str, calls: list[CapturedCall]) -> Code:
        keys = [f"{model}/{number}" for number in range(len(calls))]
        answers = [
            self._answer(f"{key}/outputs", each, is_stream=each.answers.count > 1)
            for key, each in zip(keys, calls, strict=True)
        ]
        if len(calls) == 1:
            return around("lambda inputs: ", answers[0])
        self._helpers.add("playback")
        pairs = (
            Bracketed("(", [self._tensors(f"{key}/inputs", each.inputs), answer], ")")
            for key, each, answer in zip(keys, calls, answers, strict=True)
        )
        return call("playback", list_of(pairs))

    def _answer(self, key: str, sent: CapturedCall, *, is_stream: bool) -> Code:
        responses = sent.responses or []
        if is_stream:
            return list_of(self._tensors(f"{key}/{n}", each) for n, each in enumerate(responses))
        return self._tensors(key, responses[0] if responses else [])

    def _tensors(self, key: str, tensors: Iterable[Tensor]) -> Code:
        return dict_of({each.name: self._tensor(f"{key}/{each.name}", each) for each in tensors})

    def _tensor(self, key: str, tensor: Tensor) -> str:
        if inline := array_literal(tensor):
            self._uses_numpy = True
            return inline
        self.data[key] = tensor
        return f"DATA[{literal(key)}]"


def _names(names: Iterable[str]) -> Code | None:
    items = list(map(literal, names))
    return list_of(items) if items else None


def _parameters(parameters: Mapping[str, str | bool | int | float]) -> Code | None:
    return dict_of({k: literal(v) for k, v in parameters.items()}) if parameters else None

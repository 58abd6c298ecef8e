"""Plain functions in place of the models that a model calls."""

import asyncio
import inspect
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from clearspan_engines.findings.catalogue.requests import UNKNOWN_MODEL, UNKNOWN_TENSOR
from clearspan_engines.findings.finding import (
    MAX_TRACEBACK_CHARS,
    Fault,
    Finding,
    clip,
    name_list,
    near_match,
)
from clearspan_engines.protocol import queries
from clearspan_engines.protocol.frames import Invoke
from clearspan_engines.protocol.tensors import Array, Tensor

from ..replay.in_process_calls import Emit, ReportedFault
from .arrays import Inputs, to_arrays, to_tensors
from .errors import FindingError

StandIn = Callable[
    [dict[str, Array]], Inputs | Iterable[Inputs] | Awaitable[Inputs] | AsyncIterator[Inputs]
]


class StandIns:
    """The rest of the repository, as the model `caller` sees it in a test."""

    def __init__(self, caller: str, functions: Mapping[str, StandIn]) -> None:
        for name, function in functions.items():
            if not callable(function):
                raise TypeError(
                    f"models[{name!r}] must be a function from inputs to outputs, "
                    "such as a loaded model's `infer`"
                )
        self._caller, self._functions = caller, functions

    def check(self, frame: Invoke) -> None:
        if frame.model not in self._functions:
            meant = near_match(frame.model, self._functions)
            raise Fault(
                UNKNOWN_MODEL(
                    f"model `{self._caller}` called `{frame.model}`, which has no stand-in",
                    f'pass a function for it: load_model(..., models={{"{frame.model}": function}})'
                    + (f"; there is one for `{meant}`" if meant else ""),
                    model=self._caller,
                    where=frame.where,
                )
            )

    def call(self, frame: Invoke, emit: Emit) -> list[Tensor] | None:
        returned = _guarded(frame, self._functions[frame.model], to_arrays(frame.request.inputs))
        if inspect.iscoroutine(returned):
            returned = _guarded(frame, asyncio.run, returned)
        if isinstance(returned, AsyncIterator):
            returned = _blocking(returned)
        if not isinstance(returned, Iterator | list):
            return _outputs(frame, returned, is_whole=True)
        responses, end = iter(returned), object()
        while (response := _guarded(frame, next, responses, end)) is not end:
            emit(_outputs(frame, response, is_whole=False))
        return None

    def ask(self, query: queries.RepositoryQuery) -> bool | None:
        is_known = query.model == self._caller or query.model in self._functions
        if isinstance(query, queries.IsModelReady):
            return is_known
        if not is_known:
            raise ValueError(f"model `{query.model}` has no stand-in; pass one in `models`")
        return None


def _guarded(frame: Invoke, function: Callable[..., Any], *arguments: Any) -> Any:
    """Run the test's code, and turn what it raises into the call's error."""
    try:
        return function(*arguments)
    except FindingError as error:  # The stand-in is another loaded model, which keeps the blame.
        raise Fault(error.finding) from None
    except BaseException as error:  # The outcomes of pytest are no Exceptions.
        finding = _failure(frame, f"raised {type(error).__name__}: {error}", "see its traceback")
        frames = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        # A model with a fallback must not swallow an assertion of the test's own.
        is_verdict = isinstance(error, AssertionError) or not isinstance(error, Exception)
        kind = ReportedFault if is_verdict else Fault
        raise kind(replace(finding, traceback=clip(text, MAX_TRACEBACK_CHARS))) from None


def _blocking(responses: AsyncIterator[Any]) -> Iterator[Any]:
    async def advance() -> Any:
        return await anext(responses, responses)

    with asyncio.Runner() as runner:
        while (response := runner.run(advance())) is not responses:
            yield response


def _outputs(frame: Invoke, values: Any, *, is_whole: bool) -> list[Tensor]:
    """Keep the requested outputs. One response of a stream need not have them all."""
    try:
        tensors = to_tensors(values, {})
    except (TypeError, ValueError) as error:
        problem = f"gave a response that cannot be sent: {error}"
        raise Fault(_failure(frame, problem, "return a dict of arrays")) from None
    wanted = frame.request.outputs
    if is_whole and (missing := [name for name in wanted if name not in values]):
        raise Fault(
            UNKNOWN_TENSOR(
                f"the stand-in for `{frame.model}` was asked for {name_list(missing)}, but gave "
                f"{name_list(values)}",
                "return that output, or change `requested_output_names`",
                model=frame.model,
                where=frame.where,
            )
        )
    return [tensor for tensor in tensors if not wanted or tensor.name in wanted]


def _failure(frame: Invoke, predicate: str, hint: str) -> Finding:
    message = f"the stand-in for `{frame.model}` {predicate}"
    return MODEL_ERROR(message, hint, model=frame.model, called_at=frame.where)

"""Drives a TritonPythonModel, and holds it to the rules for what `execute` returns."""

import asyncio
import inspect
import json
import sys
from collections.abc import Awaitable
from pathlib import Path
from time import monotonic_ns
from typing import Any

from ..sdk import (
    Engine,
    Fault,
    WorkerCall,
    WorkerContext,
    embedded_worker,
    name_list,
    pad_inputs,
    python_source,
)
from ..sdk.codes import BAD_EXECUTE_RETURN, LOAD_FAILED
from . import for_children, pb_utils
from .importing import BACKEND_MODULES, import_model
from .pb_utils import InferenceRequest, InferenceResponse, _state
from .pb_utils._request import received_request


class PythonEngine(Engine):
    """Runs a TritonPythonModel, with our `pb_utils` in place of Triton's."""

    runs_models_code = True

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        if embedded_worker.get() is None:
            _state.worker = context
        for name in BACKEND_MODULES:
            sys.modules[name] = pb_utils
        sys.path += for_children.__path__
        self.model_file = Path(python_source(str(self.model_file)))
        module = import_model(self.model_file, Path(self.load.directory), self.load.version)
        self._class: Any = getattr(module, "TritonPythonModel", None)
        if not callable(self._class):
            classes = [name for name, value in vars(module).items() if inspect.isclass(value)]
            raise self._not_a_model(f"has no class TritonPythonModel (it has {name_list(classes)})")
        self._model: Any = None

    def complete_config(self, config: dict[str, Any]) -> dict[str, Any] | None:
        if not hasattr(self._class, "auto_complete_config"):
            return None
        given = pb_utils.ModelConfig(json.dumps(config))
        completed: dict[str, Any] = json.loads(
            str(self._class.auto_complete_config(given) or given)
        )
        return completed

    def initialize(self, config: dict[str, Any]) -> None:
        load = self.load
        self._model = self._class()
        arguments = {
            "model_config": json.dumps(config),
            "model_instance_kind": load.device_kind,
            "model_instance_name": load.instance,
            "model_instance_device_id": str(load.device_id),
            "model_repository": load.directory,
            "model_version": load.version,
            "model_name": load.model,
        }
        self._call_hook("initialize", arguments)
        if not callable(getattr(self._model, "execute", None)):  # `initialize` may have set it.
            raise self._not_a_model("has a TritonPythonModel with no `execute` method")

    def execute(self, calls: list[WorkerCall]) -> Awaitable[None] | None:
        signature = self.state.signature
        if signature.pad_values:
            inputs = pad_inputs(signature, calls, [call.take_inputs(signature) for call in calls])
            requests = list(map(received_request, calls, inputs))
        else:
            requests = [received_request(call, call.take_inputs(signature)) for call in calls]
        calls[0].batch.called_ns = monotonic_ns()
        returned = self._model.execute(requests.copy())  # A model may sort or empty its list.
        if type(returned) is not list and inspect.isawaitable(returned):
            return self._deliver_later(calls, requests, returned)
        self._deliver(calls, requests, returned)
        return None

    def has_readiness_check(self) -> bool:
        return hasattr(self._class, "is_ready")

    def is_ready(self) -> bool:
        ready = self._call_hook("is_ready")
        if not isinstance(ready, bool):
            raise TypeError(f"`is_ready` must return a bool, not {type(ready).__name__}")
        return ready

    def finalize(self) -> None:
        self._call_hook("finalize")

    def _not_a_model(self, problem: str) -> Fault:
        return Fault(
            self.reporter.finding(
                LOAD_FAILED,
                f"model `{self.reporter.model}` failed to load: {self.model_file.name} {problem}",
                "name the class TritonPythonModel, and define `execute(self, requests)`",
                where=self.reporter.places.show((str(self.model_file), 1)),
            )
        )

    def _call_hook(self, name: str, *arguments: Any) -> Any:
        """Call one of the model's optional methods, on the event loop if it is async."""
        hook = getattr(self._model, name, None)
        result = hook(*arguments) if hook else None
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(result, self.context.loop.get()).result()
        return result

    async def _deliver_later(
        self, calls: list[WorkerCall], requests: list[InferenceRequest], pending: Awaitable[Any]
    ) -> None:
        self._deliver(calls, requests, await pending)

    def _deliver(
        self, calls: list[WorkerCall], requests: list[InferenceRequest], returned: Any
    ) -> None:
        """Answer each call with what `execute` returned for it, or else watch its sender."""
        calls[0].batch.returned_ns = monotonic_ns()
        if returned is None or (self.state.signature.decoupled and _only_nones(returned)):
            returned = [None] * len(calls)
        elif problem := self._problem_with(returned, len(calls)):
            raise self._bad_return(problem, len(calls))
        for index, call in enumerate(calls):
            if (response := returned[index]) is not None:
                error = None if response._error is None else response._finding()
                self.responder.answer(call, response._tensors, error, response._parameters)
            elif not call.ended:
                self.context.failures.watch_sender(call, requests[index]._sender, None)

    def _problem_with(self, returned: Any, count: int) -> str:
        """Describe what is wrong with the value that `execute` returned, or return ""."""
        if self.state.signature.decoupled:
            return f"a {type(returned).__name__}, but the model is decoupled"
        if not isinstance(returned, (list, tuple)):
            return f"a bare {type(returned).__name__}, not a list of responses"
        if len(returned) != count:
            return f"{len(returned)} response(s) for a batch of {count} request(s)"
        for item in returned:
            if item is not None and not isinstance(item, InferenceResponse):
                return f"a list that holds a {type(item).__name__}, not an InferenceResponse"
        return ""

    def _bad_return(self, problem: str, count: int) -> Fault:
        finding = self.reporter.finding(
            BAD_EXECUTE_RETURN,
            f"`execute` of model `{self.reporter.model}` returned {problem}",
            "send each response through `request.get_response_sender()`, and return None"
            if self.state.signature.decoupled
            else "return a list with one InferenceResponse for each request, in their order",
            batch_size=count,
        )
        code = getattr(inspect.unwrap(self._model.execute), "__code__", None)
        return Fault(
            self.reporter.places.point(finding, code and (code.co_filename, code.co_firstlineno))
        )


def _only_nones(returned: Any) -> bool:
    return isinstance(returned, (list, tuple)) and all(item is None for item in returned)


create = PythonEngine

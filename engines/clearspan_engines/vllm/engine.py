"""vLLM's AsyncLLM on the worker's event loop. The model itself runs in a child process."""

import asyncio
import dataclasses
import multiprocessing
import os
from collections.abc import Awaitable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic_ns, sleep
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from ..sdk import (
    Engine,
    Fault,
    Finding,
    NamedArray,
    SendRefused,
    WorkerCall,
    WorkerContext,
    current_batch,
)
from ..sdk.codes import CONFIG_INVALID, REQUEST_CANCELLED, WORKER_CRASHED
from ..sdk.extras import import_extra
from ..sdk.llm import ModelJson
from ..sdk.parameters import ConfigParameters
from . import explain
from .arguments import check_one_device, engine_arguments
from .children import ChildOutput, work_is_progress
from .metrics import EngineStats
from .request import Inputs
from .timeline import Timeline

if TYPE_CHECKING:
    from .runner import VllmRunner

T = TypeVar("T")

_WATCH_SECS = 0.05
_OUTPUT_DELAY_SECS = 0.5  # A dying child's output may take this long to arrive.
_SHUTDOWN_SECS = 10
# The user's own environment overrides these.
_ENVIRONMENT = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # A fork would copy the worker's locks and sockets.
}


class VllmEngine(Engine):
    """Serves each call as a task on vLLM's AsyncLLM, which does its own batching."""

    _llm: Any
    _runner: "VllmRunner"

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self._model_json = ModelJson(
            self.model_file, self.where, self.reporter.model, self.load.version
        )
        self._adapters = self._model_json.adapters
        self._stats = EngineStats(self.reporter, context.bls)
        self._child_output = ChildOutput(self.reporter)
        self._running: dict[WorkerCall, asyncio.Task[Any]] = {}
        self._stalled: set[int] = set()
        if self.load.config["max_batch_size"]:
            message = (
                f"model `{self.reporter.model}` sets `max_batch_size`, but vLLM batches by itself"
            )
            hint = "remove it from config.pbtxt; `max_num_seqs` in model.json takes its place"
            raise Fault(self.reporter.finding(CONFIG_INVALID, message, hint))
        if self.load.device_kind == "GPU":
            check_one_device(self._model_json)
            _restrict_to_gpu(self.load.device_id)
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)

    def initialize(self, config: dict[str, Any]) -> None:
        with work_is_progress(self.state, self.reporter):
            vllm = import_extra(self.reporter, "vllm", extra="vllm")
            try:
                types = {f.name: f.type for f in dataclasses.fields(vllm.AsyncEngineArgs)}
                arguments = {"use_tqdm_on_load": False} | engine_arguments(
                    self._model_json, types, self.reporter.report
                )
                with self._child_output.inherited():
                    self._on_loop(self._start(vllm.AsyncEngineArgs(**arguments)))
            except Fault:
                raise
            except Exception as error:
                raise Fault(self._failed_load(error, self.where)) from error
            for name, folder in self._adapters.items():
                try:
                    self._on_loop(self._runner.add_adapter(name, folder))
                except Exception as error:
                    raise Fault(self._failed_adapter(error, name)) from error
        reports = (
            ConfigParameters(self.reporter).get("REPORT_CUSTOM_METRICS", str.lower, "") != "false"
        )
        if reports and not arguments.get("disable_log_stats"):
            self._stats.publish(self._llm.model_config.max_model_len)
        self._children = multiprocessing.active_children()
        self._watcher = asyncio.run_coroutine_threadsafe(self._watch(), self.context.loop.get())
        self._watcher.add_done_callback(self._on_watcher_done)

    def execute(self, calls: list[WorkerCall]) -> Awaitable[None]:
        return self._serve_all(calls)

    def finalize(self) -> None:
        self._on_loop(self._stop())

    async def _start(self, arguments: Any) -> None:
        """Start vLLM on the event loop, so that its own tasks belong to no request."""
        from .runner import start_runner

        self._llm, self._runner = await start_runner(arguments, self.responder, self._stats.record)

    async def _stop(self) -> None:
        self._watcher.cancel()
        self._llm.shutdown(_SHUTDOWN_SECS)

    async def _serve_all(self, calls: list[WorkerCall]) -> None:
        current_batch.set(None)  # vLLM's own futures would only clutter the trace.
        await asyncio.gather(*map(self._serve, calls))

    async def _serve(self, call: WorkerCall) -> None:
        inputs = Inputs(call.take_inputs(self.state.signature), call.options.parameters)
        timeline = Timeline(inputs.operation(), self.reporter.model)
        outputs: list[NamedArray] | None = None
        finding: Finding | None = None
        task = asyncio.ensure_future(self._runner.run(call, inputs, timeline))
        self._running[call] = task
        try:
            outputs = await task
        except (asyncio.CancelledError, SendRefused):
            pass
        except Exception as error:
            if self._llm.errored:  # The watcher ends every open call, with the cause.
                self._note(call, timeline, WORKER_CRASHED.name)
                return
            finding = explain.failed_request(self.reporter, error)
        finally:
            self._running.pop(call, None)
        aborted = outputs is None and finding is None
        error_code = finding.code if finding else REQUEST_CANCELLED.name if aborted else ""
        self._note(call, timeline, error_code)
        if aborted:
            # The call stays open until the engine answers a question. So a hung engine is seen to
            # be stuck on abandoned work, and is replaced like any such worker.
            with suppress(Exception):
                await self._llm.is_sleeping()
        with suppress(SendRefused):
            self.responder.send(call, outputs, finding, None, True, None)

    def _note(self, call: WorkerCall, timeline: Timeline, error: str) -> None:
        for span in timeline.spans(error):
            self.reporter.note(span, (call.id,))

    async def _watch(self) -> None:
        """Poll for cancellations, stalls and the engine's death, which vLLM does not signal."""
        while not self._llm.errored:
            calls = list(self.state.calls.values())
            for call in calls:
                if call.cancelled and (task := self._running.pop(call, None)):
                    task.cancel()
            try:
                self._check_progress(calls)
            except Exception as error:  # Cancellation and the engine's death still need watching.
                self.reporter.report_bug(error)
            await asyncio.sleep(_WATCH_SECS)
        await asyncio.sleep(_OUTPUT_DELAY_SECS)
        exit_codes = [child.exitcode for child in self._children]
        self.reporter.retire(
            explain.dead_engine(self.reporter, exit_codes, self._child_output.recent())
        )

    def _on_watcher_done(self, watcher: "Future[None]") -> None:
        """Replace the worker if the watcher fails, since requests could then wait for ever."""
        if not watcher.cancelled() and (error := watcher.exception()):
            self.reporter.retire(self.reporter.explain_bug(error))

    def _check_progress(self, calls: list[WorkerCall]) -> None:
        """Report a stall only if the engine has stopped stepping, not for a wait in its queue.

        This replaces the stall detector, which is kept quiet by moving each batch's progress on.
        """
        now_ns, stalled = monotonic_ns(), set()
        for call in calls:
            call.batch.progress_ns = now_ns
            silent_secs = (now_ns - max(call.batch.begun_ns, self._stats.stepped_ns)) / 1e9
            if silent_secs > self.reporter.limits.stall_secs and not call.paused:
                stalled.add(call.id)
        if new := stalled - self._stalled:
            self.reporter.report(explain.stalled_engine(self.reporter), tuple(new))
        self._stalled = stalled

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self.context.loop.get()).result()

    def _failed_load(self, error: Exception, where: str) -> Finding:
        sleep(_OUTPUT_DELAY_SECS)
        return explain.failed_load(self.reporter, error, self._child_output.recent(), where)

    def _failed_adapter(self, error: Exception, name: str) -> Finding:
        where = self.reporter.places.show_file(self._model_json.adapters_file)
        hint = f"check the folder of the adapter `{name}`, and `max_lora_rank`"
        return replace(self._failed_load(error, where), hint=hint)


def _restrict_to_gpu(device_id: int) -> None:
    """Hide all GPUs but one, since vLLM takes the first. The id counts among the visible ones."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = (
        visible.split(",")[device_id] if visible else str(device_id)
    )


create = VllmEngine

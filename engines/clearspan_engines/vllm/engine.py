"""vLLM's AsyncLLM on the worker's event loop. The model itself runs in a child process."""

import asyncio
import multiprocessing
import os
from collections.abc import Awaitable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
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
    queries,
)
from ..sdk.codes import CONFIG_INVALID, REQUEST_CANCELLED, SETTING_IGNORED, WORKER_CRASHED
from ..sdk.extras import import_extra
from ..sdk.llm import COMMAND_LINE, ModelJson
from ..sdk.parameters import ConfigParameters
from . import explain
from .arguments import check_one_device, check_tool_parser, engine_arguments, with_defaults
from .children import ChildOutput, work_is_progress
from .command_line import in_terms_of_flags, parse_command_line
from .metrics import EngineStats
from .prefixes import RecentPrefixes
from .request import Inputs
from .timeline import Timeline, current_timeline

if TYPE_CHECKING:
    from .library import Vllm

T = TypeVar("T")

_WATCH_SECS = 0.05
_OUTPUT_DELAY_SECS = 0.5  # A dying child's output may take this long to arrive.
_SHUTDOWN_SECS = 10
# The user's own environment overrides these.
_ENVIRONMENT = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_MAX_STOP_STRINGS": "1024",  # vLLM allows 4, but only on the OpenAI routes.
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",  # A redirect could lead away from an allowed host.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # A fork would copy the worker's locks and sockets.
}


class VllmEngine(Engine):
    """Serves each call as a task on vLLM's AsyncLLM, which does its own batching."""

    _vllm: "Vllm"

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self._model_json = ModelJson(
            self.model_file, self.where, self.reporter.model, self.load.version
        )
        self._adapters = self._model_json.adapters
        self._stats = EngineStats(self.reporter)
        self._child_output = ChildOutput(self.reporter)
        self._running: dict[WorkerCall, asyncio.Task[Any]] = {}
        self._timelines: set[Timeline] = set()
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
        # The gateway has chosen the model already, perhaps by a name that vLLM does not know.
        os.environ["VLLM_SKIP_MODEL_NAME_VALIDATION"] = "1"
        if os.environ.get("VLLM_API_KEY"):
            message = f"VLLM_API_KEY is set, but does not protect model `{self.reporter.model}`"
            hint = "unset it, and start the server with --api-key"
            self.reporter.report(self.reporter.finding(SETTING_IGNORED, message, hint))

    def initialize(self, config: dict[str, Any]) -> None:
        with work_is_progress(self.state, self.reporter):
            import_extra(self.reporter, "vllm", extra="vllm")
            try:
                arguments = self._read_arguments()
                with self._child_output.inherited():
                    self._on_loop(self._start(arguments))
            except Fault:
                raise
            except Exception as error:
                raise Fault(self._failed_load(error, self.where)) from error
            for name, folder in self._adapters.items():
                try:
                    self._on_loop(self._vllm.add_adapter(name, folder))
                except Exception as error:
                    raise Fault(self._failed_adapter(error, name)) from error
        reports = (
            ConfigParameters(self.reporter).get("REPORT_CUSTOM_METRICS", str.lower, "") != "false"
        )
        if reports and not arguments.get("disable_log_stats"):
            self._stats.publish()
        self._children = multiprocessing.active_children()
        self._watcher = asyncio.run_coroutine_threadsafe(self._watch(), self.context.loop.get())
        self._watcher.add_done_callback(self._on_watcher_done)

    def execute(self, calls: list[WorkerCall]) -> Awaitable[None]:
        return self._serve_all(calls)

    def collect_metrics(self) -> list[queries.EngineFamily]:
        return self._stats.families()

    def finalize(self) -> None:
        self._on_loop(self._stop())

    def _read_arguments(self) -> dict[str, Any]:
        from . import library

        types = library.ENGINE_TYPES | library.SERVING_TYPES
        if (words := self._model_json.values.pop(COMMAND_LINE, None)) is not None:
            self.reporter.reword = partial(in_terms_of_flags, keys=types)
            parser = library.serve_parser()
            self._model_json.values |= parse_command_line(parser, words, self.reporter)
        arguments = engine_arguments(self._model_json, types, self.reporter.report)
        library.import_parser_plugins(
            arguments.get("tool_parser_plugin"), arguments.get("reasoning_parser_plugin")
        )
        check_tool_parser(self._model_json, library.tool_parser_names())
        return with_defaults(arguments, self.reporter.model, self.reporter.limits.media_host)

    async def _start(self, arguments: dict[str, Any]) -> None:
        """Start vLLM on the event loop, so that its own tasks belong to no request."""
        from .library import Vllm
        from .runner import VllmRunner
        from .serving import OpenAiServer

        self._vllm = await Vllm.start(arguments, self._stats.record)
        self._runner = VllmRunner(self._vllm, self.responder)
        self._openai = OpenAiServer(self._vllm, self.responder, self.reporter)
        self._prefixes = RecentPrefixes(self._vllm.block_size)

    async def _stop(self) -> None:
        self._watcher.cancel()
        self._vllm.shut_down(_SHUTDOWN_SECS)

    async def _serve_all(self, calls: list[WorkerCall]) -> None:
        current_batch.set(None)  # vLLM's own futures would only clutter the trace.
        await asyncio.gather(*map(self._serve, calls))

    async def _serve(self, call: WorkerCall) -> None:
        inputs = Inputs(call.take_inputs(self.state.signature), call.options.parameters)
        timeline = Timeline(call, self.responder, self._prefixes, self._vllm.slots)
        current_timeline.set(timeline)
        path = self._openai if "openai_route" in inputs.arrays else self._runner
        outputs: list[NamedArray] | None = None
        finding: Finding | None = None
        is_aborted = False
        task = asyncio.ensure_future(path.run(call, inputs, timeline))
        self._running[call] = task
        self._timelines.add(timeline)
        try:
            outputs = await task
        except (asyncio.CancelledError, SendRefused):
            is_aborted = True
        except Exception as error:
            if self._vllm.has_died:  # The watcher ends every open call, with the cause.
                self._note(call, timeline, WORKER_CRASHED.name)
                return
            finding = explain.failed_request(self.reporter, error)
        finally:
            self._running.pop(call, None)
            self._timelines.discard(timeline)
        error_code = finding.code if finding else REQUEST_CANCELLED.name if is_aborted else ""
        self._note(call, timeline, error_code)
        with suppress(Exception):  # If the engine has died, the watcher says so.
            if error_code:  # vLLM misses a cancellation that comes while it submits a prompt.
                await self._vllm.abort(timeline.sequences)
            if is_aborted:
                # The call stays open until the engine answers a question. So a hung engine is seen
                # to be stuck on abandoned work, and is replaced like any such worker.
                await self._vllm.ping()
        with suppress(SendRefused):
            self.responder.send(call, outputs, finding, None, True, None)

    def _note(self, call: WorkerCall, timeline: Timeline, error: str) -> None:
        for span in timeline.finish(self.reporter.model, error):
            self.reporter.note(span, (call.id,))

    async def _watch(self) -> None:
        """Poll for what vLLM does not signal: a call's start, a stall and the engine's death."""
        while not self._vllm.has_died:
            calls = list(self.state.calls.values())
            for call in calls:
                if call.cancelled and (task := self._running.pop(call, None)):
                    task.cancel()
            try:
                self._check_progress(calls)
                for timeline in self._timelines:
                    timeline.check_scheduled()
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

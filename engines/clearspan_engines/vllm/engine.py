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

from ..checks.model_json import ModelJson
from ..findings.catalogue.configs import CONFIG_INVALID
from ..findings.catalogue.requests import REQUEST_CANCELLED
from ..findings.catalogue.workers import WORKER_CRASHED
from ..findings.finding import Fault, Finding
from ..sdk.extras import import_extra
from ..sdk.parameters import Settings
from ..worker.calls import Call, Refusal
from ..worker.context import Desk
from ..worker.engine import Engine
from ..worker.ledger import current_batch
from ..worker.output_checks import NamedArray
from . import explain
from .arguments import check_one_device, engine_arguments
from .children import ChildOutput, work_is_progress
from .metrics import EngineStats
from .request import Inputs
from .timeline import Timeline

if TYPE_CHECKING:
    from .runner import Runner

T = TypeVar("T")

_WATCH_SECS = 0.05
_LAST_WORDS_SECS = 0.5  # for a dying child's output to come through its pipe
_SHUTDOWN_SECS = 10
# The user's own environment overrides these.
_ENVIRONMENT = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork would copy the worker's locks and sockets
}


class VllmEngine(Engine):
    _llm: Any
    _runner: "Runner"

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        shown = desk.places.show_file(self.model_file)
        self._model_json = ModelJson(self.model_file, shown, desk.model, desk.load.version)
        self._adapters = self._model_json.adapters
        self._stats = EngineStats(desk)
        self._child_output = ChildOutput(desk)
        self._running: dict[Call, asyncio.Task[Any]] = {}
        self._stalled: set[int] = set()
        if desk.load.config["max_batch_size"]:
            message = f"model `{desk.model}` sets `max_batch_size`, but vLLM batches by itself"
            hint = "remove it from config.pbtxt; `max_num_seqs` in model.json takes its place"
            raise Fault(desk.finding(CONFIG_INVALID, message, hint))
        if desk.load.device_kind == "GPU":
            check_one_device(self._model_json)
            _see_only(desk.load.device_id)
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)

    def initialize(self, config: dict[str, Any]) -> None:
        with work_is_progress(self.desk):
            vllm = import_extra(self.desk, "vllm", extra="vllm")
            try:
                types = {f.name: f.type for f in dataclasses.fields(vllm.AsyncEngineArgs)}
                arguments = {"use_tqdm_on_load": False} | engine_arguments(
                    self._model_json, types, self.desk.report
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
        reports = Settings(self.desk).get("REPORT_CUSTOM_METRICS", str.lower, "") != "false"
        if reports and not arguments.get("disable_log_stats"):
            self._stats.publish(self._llm.model_config.max_model_len)
        self._children = multiprocessing.active_children()
        self._watcher = asyncio.run_coroutine_threadsafe(self._watch(), self.desk.loop.get())
        self._watcher.add_done_callback(self._on_watcher_done)

    def execute(self, calls: list[Call]) -> Awaitable[None]:
        return self._serve_all(calls)

    def finalize(self) -> None:
        self._on_loop(self._stop())

    async def _start(self, arguments: Any) -> None:
        """On the loop, so that vLLM's own tasks start now and belong to no request."""
        from .runner import start_runner

        self._llm, self._runner = await start_runner(arguments, self._stats.record)

    async def _stop(self) -> None:
        self._watcher.cancel()
        self._llm.shutdown(_SHUTDOWN_SECS)

    async def _serve_all(self, calls: list[Call]) -> None:
        current_batch.set(None)  # the spans say more than the futures inside vLLM would
        await asyncio.gather(*map(self._serve, calls))

    async def _serve(self, call: Call) -> None:
        inputs = Inputs(call.take_inputs(), call.options.parameters)
        timeline = Timeline(inputs.operation(), self.desk.model)
        outputs: list[NamedArray] | None = None
        finding: Finding | None = None
        task = asyncio.ensure_future(self._runner.run(call, inputs, timeline))
        self._running[call] = task
        try:
            outputs = await task
        except (asyncio.CancelledError, Refusal):
            pass
        except Exception as error:
            if self._llm.errored:  # the watcher ends every open call, with the cause
                self._note(call, timeline, WORKER_CRASHED.name)
                return
            finding = explain.failed_request(self.desk, error)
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
        with suppress(Refusal):
            call.send(outputs, finding, None, True, None)

    def _note(self, call: Call, timeline: Timeline, error: str) -> None:
        for span in timeline.spans(error):
            self.desk.note(span, (call.id,))

    async def _watch(self) -> None:
        """vLLM says nothing of a request that waits in its queue, so we look for ourselves."""
        while not self._llm.errored:
            calls = list(self.desk.calls.values())
            for call in calls:
                if call.cancelled and (task := self._running.pop(call, None)):
                    task.cancel()
            try:
                self._check_progress(calls)
            except Exception as error:  # Cancellation and the engine's death still need watching.
                self.desk.report_bug(error)
            await asyncio.sleep(_WATCH_SECS)
        await asyncio.sleep(_LAST_WORDS_SECS)
        exit_codes = [child.exitcode for child in self._children]
        self.desk.retire(explain.dead_engine(self.desk, exit_codes, self._child_output.recent()))

    def _on_watcher_done(self, watcher: "Future[None]") -> None:
        """Without the watcher, the requests of an engine that dies would wait for ever."""
        if not watcher.cancelled() and (error := watcher.exception()):
            self.desk.retire(self.desk.explain_bug(error))

    def _check_progress(self, calls: list[Call]) -> None:
        """In the watchdog's place: waiting for its turn in an engine at work is no stall."""
        now_ns, stalled = monotonic_ns(), set()
        for call in calls:
            call.batch.progress_ns = now_ns
            silent_secs = (now_ns - max(call.batch.begun_ns, self._stats.stepped_ns)) / 1e9
            if silent_secs > self.desk.limits.stall_secs and not call.paused:
                stalled.add(call.id)
        if new := stalled - self._stalled:
            self.desk.report(explain.stalled_engine(self.desk), tuple(new))
        self._stalled = stalled

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self.desk.loop.get()).result()

    def _failed_load(self, error: Exception, where: str) -> Finding:
        sleep(_LAST_WORDS_SECS)
        return explain.failed_load(self.desk, error, self._child_output.recent(), where)

    def _failed_adapter(self, error: Exception, name: str) -> Finding:
        where = self.desk.places.show_file(self._model_json.adapters_file)
        finding = self._failed_load(error, where)
        finding.hint = f"check the folder of the adapter `{name}`, and `max_lora_rank`"
        return finding


def _see_only(device_id: int) -> None:
    """vLLM takes the first GPU that it sees. The id counts among those that the server sees."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = (
        visible.split(",")[device_id] if visible else str(device_id)
    )


create = VllmEngine

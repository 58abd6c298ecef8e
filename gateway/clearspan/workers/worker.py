"""One worker as the gateway sees it, from its load to its exit.

Loading takes two round trips: `import_model` starts the process and lets the model complete its
config, and `initialize` gives it the final config.

Its `WorkerConnection` moves frames and reports the exit. It is a process, or a thread of one
(`shared_process.py`). This class routes each frame: those about batches go to its `Instance`, calls
to other models go to its `BlsDispatcher`, and logs, events, findings and queries are handled here.
"""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic, monotonic_ns, time_ns
from typing import Any

from clearspan_engines.findings.catalogue.workers import LOAD_FAILED, STALL, WORKER_CRASHED
from clearspan_engines.findings.finding import Fault, Finding, clip
from clearspan_engines.protocol import frames, queries
from clearspan_engines.protocol.events import LOAD_STAGE, Event, LogLevel
from clearspan_engines.protocol.packets import ENCODING_ERRORS, explain_unencodable
from clearspan_engines.protocol.signature import Signature

from ..tasks import Tasks, reporting_exceptions
from ..tracing.folding import add_event, set_profile
from ..tracing.ranges import BuildRange
from ..tracing.records import Record
from .bls import BlsDispatcher
from .connection import WorkerConnection
from .crashes import FATAL_MARKER, MAX_DUMP_CHARS, explain_bystander, explain_crash, explain_freeze
from .environment import Interpreter
from .instance import Instance
from .load_progress import LoadProgress
from .process import WorkerProcess
from .services import WorkerServices

_MAX_TRACED_LOG_CHARS = 500
_FINALIZE_SECS = 30


class Worker:
    """The process or thread that runs one instance of one model."""

    def __init__(
        self,
        services: WorkerServices,
        load: frames.Load,
        new_process: Callable[["Worker"], WorkerConnection] = WorkerProcess,
    ) -> None:
        self._services = services
        self._recorder = services.recorder
        self.load = load
        self.process = new_process(self)
        self.bls = BlsDispatcher(services, self.process, load)
        self.instance = Instance(self.process, load, self.bls, services.recorder)
        # This is called last when the worker is gone, with the number of requests it had begun.
        self.after_loss: Callable[[int], None] = lambda _: None
        self.has_readiness_check = False
        self.thread: frames.ThreadStarted | None = None  # This is None if it has its own process.
        # While the worker loads, events and findings that belong to no request go into this record.
        self.load_record: Record | None = None
        # This is what its load is doing, in words for the log. It is empty once it has loaded.
        self.load_stage = "preparing its environment"
        self.is_stopping = False
        self.exit_cause: Finding | None = None  # This says why it died, or is being killed.
        # Instances that share a process are lost together, and only one of them counts the loss.
        self.counts_its_loss = True
        self._load_reply: asyncio.Future[Any] | None = None
        # This outlives the load, because the report of a slow load may arrive just after its end.
        self._load_progress: LoadProgress | None = None
        self._open_queries: dict[int, asyncio.Future[frames.Answer]] = {}
        self._query_ids = itertools.count(1)
        self._tasks = Tasks()
        self._dump = self._last_output = ""
        self._handlers: dict[type, Callable[[Any], None]] = {
            frames.Executed: self.instance.on_executed,
            frames.Response: self.instance.on_response,
            frames.Begun: self.instance.on_begun,
            frames.Enqueued: self.instance.on_enqueued,
            frames.Dequeued: self.instance.on_dequeued,
            frames.Counted: self._on_counted,
            frames.ThreadStarted: partial(setattr, self, "thread"),
            frames.Imported: self._on_load_reply,
            frames.Ready: self._on_load_reply,
            frames.LoadFailed: self._on_load_reply,
            frames.Unfit: lambda frame: self.replace(frame.finding),
            frames.Noted: lambda frame: self._note(frame.calls, frame.event),
            frames.Profiled: self._on_profiled,
            frames.Measured: self._on_measured,
            frames.Logged: self._on_logged,
            frames.Reported: lambda frame: self._report(frame.calls, frame.finding),
            frames.Invoke: self._on_invoke,
            frames.Cancel: lambda frame: self.bls.cancel(frame.call),
            frames.Pause: lambda frame: self.bls.pause(frame.call, frame.paused),
            frames.Ask: self._on_ask,
            frames.Answer: self._on_answer,
        }

    @property
    def thread_id(self) -> int:
        """The kernel's id of the thread that runs the batches. A main thread's is the pid."""
        return self.thread.native_id if self.thread else self.process.pid

    async def import_model(self, interpreter: Interpreter, record: Record) -> dict[str, Any] | None:
        """Start the process. Returns the config if the model completed it. Raises Fault."""
        self.load_record, self.load_stage = record, "importing"
        try:
            await self.process.start(interpreter)
        except OSError as error:
            message = f"model `{self.load.model}` failed to load: its worker cannot start: {error}"
            hint = "check the interpreter, and the limits on processes, memory and open files"
            raise Fault(LOAD_FAILED(message, hint, model=self.load.model)) from error
        config: dict[str, Any] | None = (await self._load_step(self.load)).config
        return config

    async def initialize(self, config: dict[str, Any], signature: Signature) -> None:
        """Give the model its final config, and wait until it is ready. Raises Fault."""
        self.load_stage = "initializing"
        ready = await self._load_step(frames.Initialize(config, signature))
        self.has_readiness_check = ready.has_readiness_check

    async def stop(self, *, gently: bool = True) -> None:
        """End the process and wait for that. If `gently`, the model first runs `finalize`."""
        self.is_stopping = True
        if not self.process.pid:
            return
        try:
            if gently:
                self.process.send([frames.Stop()])
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.process.exited.wait(), _FINALIZE_SECS)
        finally:
            self.process.kill()
        await self.process.exited.wait()

    def replace(self, cause: Finding) -> None:
        """Kill the process, so that the pool starts another. Its calls fail with `cause`."""
        self.exit_cause = cause
        self.process.kill()

    async def ask(self, query: queries.QueryToWorker, timeout_secs: float) -> frames.Answer:
        """Put a query to the worker, even while it executes. A time-out is an error answer."""
        id = next(self._query_ids)
        answer = self._open_queries[id] = asyncio.Future[frames.Answer]()
        self.process.send_aside(frames.Ask(id, query))
        try:
            return await asyncio.wait_for(answer, timeout_secs)
        except TimeoutError:
            return frames.Answer(id, error=f"no answer within {timeout_secs:g} s")
        finally:
            del self._open_queries[id]

    def on_frames(self, received: list[frames.WorkerFrame]) -> None:
        handlers = self._handlers
        for frame in received:
            try:
                handlers[type(frame)](frame)
            except Exception as error:  # The frames behind it may be for other requests.
                self._recorder.report_bug(error)

    def on_output(self, text: str) -> None:
        self.keep_output(text)
        self._log("info", "native", text)

    def keep_output(self, text: str) -> None:
        """Remember what native code wrote, since it may explain a crash."""
        self._last_output = f"{self._last_output}\n{text}"[-4000:]

    def on_dump(self, text: str) -> None:
        if not self._dump:  # A dump arrives in pieces, so it is read a little later.
            asyncio.get_running_loop().call_later(0.2, self._read_dump)
        self._dump = (self._dump + text)[:MAX_DUMP_CHARS]

    def on_garbled(self, problem: str) -> None:
        model, version = self.load.model, self.load.version
        self.replace(
            WORKER_CRASHED(
                f"the worker of model `{model}` sent a frame that cannot be read: {problem}",
                "look for code that writes to descriptors it did not open, or prints after a fork",
                model=model,
                version=version,
            )
        )

    def on_exit(self, status: int, culprit: "Worker | None" = None) -> None:
        """Note the exit. A `culprit` is another instance, which ended the process of both."""
        with reporting_exceptions():
            self._services.custom_metrics.release(self)
        self.bls.cancel_all()
        if self.exit_cause is None and not self.is_stopping:
            if culprit is None:
                self.exit_cause = self._explain_exit(status)
            else:
                self.instance.is_bystander = True
                name, cause = culprit.load.instance, culprit.exit_cause
                self.exit_cause = explain_bystander(self.load, name, cause)
        self._dump = ""
        if self.exit_cause is not None:
            self._on_load_reply(frames.LoadFailed(self.exit_cause))
        self.announce_loss()

    def announce_loss(self) -> None:
        """Tell the instance's owner, and then the pool, that the process is gone."""
        begun_count = 0
        try:
            begun_count = self.instance.on_lost(self.exit_cause)
        finally:
            self.after_loss(begun_count)

    def _explain_exit(self, status: int) -> Finding:
        dump = "".join(self._dump.partition(FATAL_MARKER)[1:])
        loading = self.load_record is not None
        try:
            return explain_crash(self.load, status, dump, self._last_output, loading=loading)
        except Exception as error:  # The worker's requests need an answer all the same.
            return self._recorder.report_bug(error)

    async def _load_step(self, frame: frames.Frame) -> Any:
        """Send one of the load's frames, and return the reply. Raises Fault."""
        if self.process.exited.is_set() and self.exit_cause is not None:
            raise Fault(self.exit_cause)
        self._load_reply = asyncio.get_running_loop().create_future()
        try:
            self.process.send([frame])
        except ENCODING_ERRORS as error:
            raise Fault(explain_unencodable(frame, error, self.load)) from error
        self._load_progress = LoadProgress(self.load.limits.stall_secs, monotonic())
        following = self._tasks.spawn(self._load_progress.follow(self.process.pid))
        try:
            reply = await self._load_reply
        finally:
            following.cancel()
        if isinstance(reply, frames.LoadFailed):
            raise Fault(reply.finding)
        return reply

    def _on_load_reply(self, frame: frames.Frame) -> None:
        if self._load_reply is not None and not self._load_reply.done():
            self._load_reply.set_result(frame)

    def _read_dump(self) -> None:
        """Report a dump that came from a freeze. That of a crash is left for `on_exit`."""
        if self._dump and FATAL_MARKER not in self._dump:
            running = tuple(sent.id for sent in self.instance.running())
            self._report(running, explain_freeze(self.load, self._dump))
            self._dump = ""

    def _note(self, ids: tuple[int, ...], event: Event) -> None:
        """Add an event to the traces of some calls, or to that of the load."""
        event = self._recorder.redacted(event)
        for call in self.instance.calls_for(ids):
            add_event(call.step, event)
            self._recorder.amend(call.record)
        if not ids and self.load_record is not None:
            add_event(self.load_record, event)
            if event.name == LOAD_STAGE:
                self.load_stage = event.attributes["stage"]

    def _on_profiled(self, frame: frames.Profiled) -> None:
        # A profile holds places in code and times but no values, so --redact has nothing to mask.
        for call in self.instance.calls_for(frame.calls):
            set_profile(call.step, frame.event)
            self._recorder.amend(call.record)

    def _on_counted(self, frame: frames.Counted) -> None:
        for call in self.instance.calls_for((frame.call,)):
            call.step.tokens = frame.usage
            self._recorder.amend(call.record)

    def _on_measured(self, frame: frames.Measured) -> None:
        if self.load_record is not None:  # A warm-up's made-up inputs are not typical values.
            return
        for call in self.instance.calls_for((frame.call,)):
            build = (call.step.model, call.step.version, call.step.digest)
            offset_ns = time_ns() - monotonic_ns()
            interval = (frame.first_ns + offset_ns, frame.last_ns + offset_ns)
            self._recorder.keep_ranges([BuildRange(*build, *interval, r) for r in frame.ranges])

    def _on_logged(self, frame: frames.Logged) -> None:
        calls = self.instance.calls_for(frame.calls[:1])
        self._log(frame.level, frame.source, frame.text, calls[0].record if calls else None)
        text = clip(frame.text, _MAX_TRACED_LOG_CHARS)
        attributes = {"level": frame.level, "source": frame.source, "text": text}
        self._note(frame.calls, Event(frame.at_ns, "log", attributes, len(frame.calls) > 1))

    def _log(self, level: LogLevel, source: str, text: str, record: Record | None = None) -> None:
        fields = {"trace_id": record.trace_id, "span_id": record.span_id} if record else {}
        log = self._recorder.log
        log.write(level, "model_output", model=self.load.model, source=source, text=text, **fields)

    def _report(self, ids: tuple[int, ...], finding: Finding) -> None:
        """Report a finding under the calls that it names, or else under the load, or by itself."""
        if finding.code == STALL.name:
            progress = self._load_progress
            if not ids and progress is not None and not progress.is_stalled(monotonic()):
                return
            self.instance.is_stalled = True
        calls = self.instance.calls_for(ids)
        for call in calls:
            call.model.report(call, finding)
        if calls:
            return
        if self.load_record is not None:
            self._recorder.report(finding, self.load_record)
        else:
            self._recorder.report_alone(finding)

    def _on_invoke(self, frame: frames.Invoke) -> None:
        # A call from `finalize` loads nothing, because loads may be waiting for this worker's exit.
        self.bls.invoke(frame, self.instance.calls_for(frame.calls), may_load=not self.is_stopping)

    def _on_answer(self, answer: frames.Answer) -> None:
        if (waiter := self._open_queries.get(answer.id)) and not waiter.done():
            waiter.set_result(answer)

    def _on_ask(self, ask: frames.Ask) -> None:
        if isinstance(ask.query, queries.MetricQuery):
            answer = frames.Answer(ask.id)
            try:
                answer.value = self._services.custom_metrics.handle(self, ask.query)
            except ValueError as error:
                answer.error = str(error)
            except Exception as error:
                answer.error = self._recorder.report_bug(error).message
            if ask.id:
                self._send_answer(answer)
        elif isinstance(ask.query, queries.GetTraceparent):
            calls = self.instance.calls_for((ask.query.call,))
            self.process.send_aside(frames.Answer(ask.id, calls[0].traceparent() if calls else ""))
        elif isinstance(ask.query, queries.RepositoryQuery):
            self._tasks.spawn(self._ask_repository(ask.id, ask.query))

    async def _ask_repository(self, id: int, query: queries.RepositoryQuery) -> None:
        answer = frames.Answer(id)
        try:
            answer.value = await self._services.ask_repository(query)
        except Fault as fault:
            answer.error = fault.finding.message
        except Exception as error:
            answer.error = self._recorder.report_bug(error).message
        self._send_answer(answer)

    def _send_answer(self, answer: frames.Answer) -> None:
        try:
            self.process.send_aside(answer)
        except ENCODING_ERRORS as error:  # The model is waiting, so it must get something.
            problem = explain_unencodable(answer, error, self.load).message
            self.process.send_aside(frames.Answer(answer.id, error=problem))

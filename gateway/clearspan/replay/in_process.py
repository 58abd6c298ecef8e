"""Plays the gateway for one Python model that runs in this process.

`replay --step` and `clearspan.testing` both use it. Three kinds of thread take part:

- The model's thread is in `runtime.run`, which is the real worker. The owner chooses that thread.
- The gateway's thread handles the worker's frames, and whatever is passed to `post`. It alone
  touches the open calls, so they need no lock, and a finalizer may post from anywhere.
- The owner's threads call `load`, `run_batch`, `catch_up` and `close`, which wait.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Protocol, TypeVar

from msgspec.structs import replace

from clearspan_engines.embedded.runtime import EmbeddedRuntime
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol import frames, queries

from ..batching.controls import Controls
from ..metrics.custom import CustomMetrics
from ..repository.config.json_form import config_to_json
from ..repository.loading.engines import load_frame, sequence_controls
from ..repository.loading.placement import placements
from ..repository.model_source import ModelSource, raise_first_error, signature_of
from ..repository.reader import complete
from ..tracing.recorder import internal_error
from .in_process_calls import OtherModels, ThreadedBls

T = TypeVar("T")
# The owner decides how long to wait, because a pause in a debugger is not a stall.
_LIMITS = frames.Limits(stall_secs=10**7, profile_after_ms=0)


class CallListener(Protocol):
    """Hears what becomes of one request, on the gateway's thread."""

    def respond(self, response: frames.Response) -> None: ...

    def report(self, finding: Finding) -> None:
        """Take a finding that does not end the request."""

    def executed(self, *, again: bool) -> None:
        """Note that `execute` has returned. `again` means that it asks to be rescheduled."""

    def traceparent(self) -> str: ...


@dataclass
class BatchAnswer:
    """All that came back for one request of `run_batch`."""

    responses: list[frames.Response] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    ended: threading.Event = field(default_factory=threading.Event)
    _is_answered: bool = False
    _is_executed: bool = False

    def respond(self, response: frames.Response) -> None:
        self.responses.append(response)
        self.findings += filter(None, (response.error, *(response.warnings or ())))
        self._is_answered |= response.final
        if self._is_answered and self._is_executed:
            self.ended.set()

    def report(self, finding: Finding) -> None:
        self.findings.append(finding)

    def executed(self, *, again: bool) -> None:
        self._is_executed = True
        if again or self._is_answered:
            self.ended.set()

    def traceparent(self) -> str:
        return ""


class InProcessGateway:
    """The gateway's side of the protocol, for one embedded worker.

    `source`, `signature` and `controls` are final once `load` has returned.
    """

    def __init__(
        self,
        source: ModelSource,
        version: int,
        others: OtherModels,
        log: Callable[[frames.Logged], None],
        report: Callable[[Finding], None],
    ) -> None:
        """`report` takes the findings that belong to no open request."""
        self.source, self.signature = source, signature_of(source, version)
        self.controls: Controls | None = None
        self.metrics = CustomMetrics()
        # This is set if the worker can never answer again, as when it has lost its CUDA context.
        self.loss: Finding | None = None
        self._version, self._others, self._log, self._report = version, others, log, report
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._is_closed = False
        load = load_frame(source, version, _LIMITS, next(placements(source.config)))
        self.runtime = EmbeddedRuntime(load, lambda got: self.post(partial(self._on_frames, got)))
        self._bls = ThreadedBls(others, self.runtime.send, self.post, self._report_for)
        self._load_replies: SimpleQueue[frames.Frame] = SimpleQueue()
        self._unanswered: dict[int, CallListener] = {}
        self._batches: dict[int, dict[int, CallListener]] = {}
        self._call_ids, self._batch_ids = itertools.count(1), itertools.count(1)
        self._filler_ids = itertools.count(-1, -1)
        self._thread = threading.Thread(target=self._serve, name="clearspan-gateway", daemon=True)
        self._thread.start()

    def load(self) -> None:
        """Take the worker through its load. Raises Fault."""
        imported = self._load_reply(frames.Imported)
        if imported.config is not None:
            self.source = complete(self.source, imported.config)
            raise_first_error(self.source.findings)
        self.signature = signature = signature_of(self.source, self._version)
        if self.source.config.HasField("sequence_batching"):
            self.controls = sequence_controls(self.source, signature)
            signature = replace(signature, outputs=self.controls.state_outputs | signature.outputs)
        self.runtime.send(frames.Initialize(config_to_json(self.source.config), signature))
        self._load_reply(frames.Ready)
        self.runtime.load_ended.wait()

    def post(self, job: Callable[[], object]) -> None:
        """Have the gateway's thread run a function."""
        if not self._is_closed:
            self._jobs.put(job)

    def call(self, job: Callable[[], T]) -> T:
        """Run a function on the gateway's thread, and return its result."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(job())
            except Exception as error:
                outcome.set_exception(error)

        self.post(run)
        return outcome.result()

    def run_batch(self, requests: Sequence[frames.Request]) -> list[BatchAnswer]:
        """Start one batch exactly as it is given, with no check. Each request runs only once."""
        answers = [BatchAnswer() for _ in requests]
        self.call(partial(self.execute, requests, answers))
        return answers

    def execute(
        self, requests: Sequence[frames.Request], listeners: Sequence[CallListener]
    ) -> None:
        """Send a batch, from the gateway's thread. A request whose id is 0 is given one.

        A negative id marks the filler of a sequence's slot, which has no listener.
        """
        for request in requests:
            if request.call <= 0:
                request.call = next(self._filler_ids if request.call else self._call_ids)
        ids = (request.call for request in requests if request.call > 0)
        batch, members = next(self._batch_ids), dict(zip(ids, listeners, strict=True))
        self.runtime.send(frames.Execute(batch, list(requests)))
        self._batches[batch] = members
        self._unanswered |= members
        if self.loss:
            self._fail_all(self.loss)

    def cancel(self, id: int) -> None:
        """Cancel a request and the calls that it has made, from the gateway's thread."""
        self.runtime.send(frames.Cancel(id))
        self._bls.caller_cancelled(id)

    def catch_up(self) -> None:
        """Wait until all that the worker has found, or logged, has been passed on."""
        done = threading.Event()
        self.runtime.catch_up(lambda: self.post(done.set))
        done.wait()

    def stop(self) -> None:
        """Cancel the open requests, and have the model's thread finalize and return."""

        def cancel_and_stop() -> None:
            for id in self._unanswered:
                self.cancel(id)
            self.runtime.send(frames.Stop())

        self.post(cancel_and_stop)

    def close(self) -> None:
        """End every thread but the model's own, and leave the process as it was."""
        self.call(self._bls.cancel_all)
        self.runtime.close()
        self._is_closed = True
        self._jobs.put(None)
        self._thread.join()

    def _load_reply(self, kind: type[T]) -> T:
        reply = self._load_replies.get()
        if isinstance(reply, frames.LoadFailed):
            raise Fault(reply.finding)
        assert isinstance(reply, kind)
        return reply

    def _serve(self) -> None:
        for job in iter(self._jobs.get, None):
            try:
                job()
            except Exception as error:  # Whoever waits for an answer must get one.
                self._fail_all(internal_error(error))

    def _on_frames(self, received: list[frames.WorkerFrame]) -> None:
        for frame in received:
            match frame:
                case frames.Imported() | frames.Ready() | frames.LoadFailed():
                    self._load_replies.put(frame)
                case frames.Response():
                    self._on_response(frame)
                case frames.Executed():
                    for response in frame.responses:
                        self._on_response(response)
                    for id, listener in self._batches.pop(frame.batch, {}).items():
                        listener.executed(again=id in frame.rescheduled)
                case frames.Reported():
                    self._report_for(frame.calls, frame.finding)
                case frames.Logged():
                    self._log(frame)
                case frames.Invoke():
                    self._bls.invoke(frame)
                case frames.Cancel():
                    self._bls.cancel(frame.call)
                case frames.Pause():
                    self._bls.pause(frame.call, frame.paused)
                case frames.Ask():
                    self._answer(frame)
                case frames.Unfit():
                    self._fail_all(frame.finding)

    def _on_response(self, response: frames.Response) -> None:
        if listener := self._unanswered.get(response.call):
            listener.respond(response)
            if response.final:
                del self._unanswered[response.call]

    def _report_for(self, ids: tuple[int, ...], finding: Finding) -> None:
        known = [self._unanswered, *self._batches.values()]
        listeners = {id: each[id] for each in known for id in ids if id in each}
        for listener in listeners.values():
            listener.report(finding)
        if not listeners:
            self._report(finding)

    def _fail_all(self, finding: Finding) -> None:
        self.loss = finding
        self._load_replies.put(frames.LoadFailed(finding))
        if not self._unanswered:
            self._report(finding)
        for id in list(self._unanswered):
            self._on_response(frames.Response(id, None, finding))
        while self._batches:
            for listener in self._batches.popitem()[1].values():
                listener.executed(again=False)

    def _answer(self, ask: frames.Ask) -> None:
        answer, query = frames.Answer(ask.id), ask.query
        try:
            if isinstance(query, queries.MetricQuery):
                answer.value = self.metrics.handle(self, query)
            elif isinstance(query, queries.RepositoryQuery):
                answer.value = self._others.ask(query)
            elif isinstance(query, queries.GetTraceparent) and query.call in self._unanswered:
                answer.value = self._unanswered[query.call].traceparent()
        except ValueError as error:
            answer.error = str(error)
        if ask.id:
            self.runtime.send(answer)

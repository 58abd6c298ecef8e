"""The life of one model in a test: its load, its requests and their findings, and its end."""

import sys
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from clearspan_engines.findings.catalogue.requests import SEQUENCE_NOT_STARTED, UNARY_CALL_TO_STREAM
from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.events import LogLevel
from clearspan_engines.protocol.frames import Logged, Options, Request, Response
from clearspan_engines.protocol.packets import ENCODING_ERRORS, pack

from ..frontends.inference import read_options
from ..replay.in_process import InProcessGateway
from ..repository.loading.warmup import sample_inputs, warm_up_failure
from ..repository.model_source import ModelSource
from ..text import printable
from .arrays import Inputs, Outputs, to_tensors
from .errors import FindingError
from .finding_log import FindingLog, distinct
from .scheduled_model import ScheduledModel, SubmittedRequest
from .stand_ins import StandIns
from .waiting import DEFAULT_TIMEOUT_SECS, wait_for

# A model that has stalled already, or was interrupted, gets only this long to stop.
_HURRIED_STOP_SECS = 1.0
# Two models that loaded at once, from two threads, would mix their imports.
_LOAD_TURN = threading.Lock()


class LogLine(str):
    """A line that the model gave to `pb_utils.Logger`, with its `level`."""

    level: LogLevel = "info"

    def at_level(self, level: LogLevel) -> Self:
        self.level = level
        return self


class ModelSession:
    """Runs the model on a thread of its own, so that the test can time out, and read a stream."""

    def __init__(
        self, source: ModelSource, version: int, stand_ins: StandIns, findings: FindingLog
    ) -> None:
        self.findings, self._recorder = findings, findings.recorder
        self.logs: list[LogLine] = []
        self.gateway = InProcessGateway(
            source, version, stand_ins, self._log, self._recorder.report_alone
        )
        self._runtime = self.gateway.runtime
        self._thread = threading.Thread(
            target=self._runtime.run, name=f"clearspan-model-{source.name}", daemon=True
        )
        self._is_closed = self._has_stalled = False

    def load(self) -> None:
        """Import, initialize and warm up the model. Raises FindingError."""
        __tracebackhide__ = True
        try:
            with _LOAD_TURN:
                self._thread.start()
                self.gateway.load()
            self._warm_up()
        except Fault as fault:
            raise self._error([fault.finding]) from None
        self.model = ScheduledModel(self.gateway, self._recorder)
        self.raise_late_findings()

    def close(self, *, hurried: bool) -> FindingError | None:
        """Finalize the model, and return the findings that no call has raised, if there are any."""
        try:
            self.gateway.stop()
            hurried |= self._has_stalled or self.gateway.loss is not None
            if not wait_for(
                self._has_stopped, _HURRIED_STOP_SECS if hurried else DEFAULT_TIMEOUT_SECS
            ):
                hint = "stop when `is_cancelled()` is true, and give each wait an end"
                if not hurried:
                    stall = self._runtime.explain_stall(DEFAULT_TIMEOUT_SECS, hint)
                    self.gateway.post(partial(self._recorder.report_alone, stall))
            self.gateway.catch_up()
            running = self.gateway.call(lambda: list(self._recorder.running.values()))
            findings = [*self.findings.take(running), *self.findings.take_late()]
            return self._error(findings) if findings else None
        finally:
            self._is_closed = True
            self.gateway.close()

    def catch_up(self) -> None:
        if not self._is_closed:
            self.gateway.catch_up()

    def raise_late_findings(self) -> None:
        __tracebackhide__ = True
        self.catch_up()
        if findings := self.findings.take_late():
            raise self._error(findings)

    def infer_batch(
        self, requests: Sequence[SubmittedRequest], timeout: float | None
    ) -> list[Outputs | FindingError]:
        """Run requests in one batch, and return each one's outputs or else its findings."""
        __tracebackhide__ = True
        with self._running(requests, streaming=False):
            responses = [self._next_response(request, timeout) for request in requests]
            self.catch_up()
            results: list[Outputs | FindingError] = []
            for request, response in zip(requests, responses, strict=True):
                findings = [*filter(None, [response.error]), *self.findings.take([request.record])]
                outputs = Outputs(response.outputs or (), response.parameters)
                results.append(self._error(findings) if findings else outputs)
            return results

    def stream(
        self, request: SubmittedRequest, timeout: float | None
    ) -> Generator[Outputs, None, None]:
        """Yield an empty response once the request has been sent, and then the real ones."""
        __tracebackhide__ = True
        with self._running([request], streaming=True):
            yield Outputs()
            while True:
                response = self._next_response(request, timeout)
                if response.final:
                    self.catch_up()
                    # What came after the last response, such as a second FINAL, is raised after it.
                    if response.outputs and not (response.error or response.warnings):
                        yield Outputs(response.outputs, response.parameters)
                        response.outputs = None
                if response.final or response.error or response.warnings:
                    self._raise_for(request, response.error)
                if response.outputs:
                    yield Outputs(response.outputs, response.parameters)
                if response.final:
                    break
        self.raise_late_findings()

    def new_request(
        self,
        inputs: Inputs,
        outputs: Sequence[str] | None,
        parameters: Mapping[str, Any] | None,
        request_id: str,
    ) -> SubmittedRequest:
        __tracebackhide__ = True
        if self._is_closed:
            raise RuntimeError("the model has been unloaded; use it inside its `with` block")
        tensors = to_tensors(inputs, self.model.signature.inputs)
        names = [outputs] if isinstance(outputs, str) else list(outputs or ())
        if not all(isinstance(text, str) for text in (request_id, *names, *(parameters or ()))):
            raise TypeError("`request_id`, and each name of an output or parameter, must be a str")
        try:
            options = read_options(request_id, dict(parameters or {}))
            pack([Request(0, [], (*names, *inputs), options)])  # type: ignore[list-item]
        except Fault as fault:
            raise FindingError([fault.finding]) from None
        except ENCODING_ERRORS as error:
            raise ValueError(f"the request cannot be sent: {error}") from None
        begin = partial(self._recorder.begin, "internal", "test", self.model.name)
        return SubmittedRequest(self.gateway.call(begin), tensors, names, options)

    @contextmanager
    def _running(self, requests: Sequence[SubmittedRequest], *, streaming: bool) -> Iterator[None]:
        """Submit requests, and cancel those that are still open at the end of the block."""
        __tracebackhide__ = True
        # A debugger that has asked for every thread needs no help.
        self._runtime.trace_with(None if threading.gettrace() else sys.gettrace())

        def end() -> None:
            for request in requests:
                if not request.call.ended:
                    request.call.cancel()
                self._recorder.end(request.record, "")

        self.gateway.post(partial(self.model.submit_together, requests, streaming=streaming))
        try:
            yield
        finally:
            self.gateway.post(end)

    def _next_response(self, request: SubmittedRequest, timeout: float | None) -> Response:
        """Wait for a response. The last one also waits for `execute`, which may yet go wrong."""
        __tracebackhide__ = True
        if self._is_closed:
            raise RuntimeError("the model has been unloaded; read a stream inside its `with` block")
        self._runtime.activate()
        if wait_for(request.has_response, timeout):
            response = request.responses.popleft()
            # A request that the gateway has cancelled may stay in `execute` for any length of time.
            is_cut_off = response.error and response.error.code == UNARY_CALL_TO_STREAM.name
            if not response.final or is_cut_off or wait_for(request.has_left_execute, timeout):
                return response
        raise self._stalled(timeout or 0, request)

    def _stalled(self, waited_secs: float, request: SubmittedRequest) -> FindingError:
        self._has_stalled = True
        hint = "see what that line waits for; if it is only slow, pass a larger `timeout`"
        stall = self._runtime.explain_stall(waited_secs, hint)
        self.gateway.call(partial(self._recorder.report, stall, request.record))
        self.catch_up()
        return self._error(
            [*self.findings.take([request.record]), stall, *self.findings.take_late()]
        )

    def _raise_for(self, request: SubmittedRequest, error: Finding | None) -> None:
        __tracebackhide__ = True
        findings = self.findings.take([request.record])
        # The recorder counts an error once, however often a stream repeats it.
        if error is not None and self.findings.fails(error.with_severity("error")):
            findings.insert(0, error)
        if findings:
            raise self._error(findings)

    def _error(self, findings: Sequence[Finding]) -> FindingError:
        """Make the exception. Its traceback ends in the model's, where `pytest --pdb` stops."""
        error = FindingError(distinct(map(_with_test_hint, findings)))
        raised = self._runtime.exception_behind(error.finding)
        if raised is None:
            return error
        # Quitting the debugger, or `pytest.skip`, is meant for the test's runner.
        if type(raised).__name__ in ("BdbQuit", "Exit", "Skipped"):
            raise raised
        frames = raised.__traceback__
        while frames and "/clearspan_engines/" in frames.tb_frame.f_code.co_filename:
            frames = frames.tb_next
        return error.with_traceback(frames)

    def _warm_up(self) -> None:
        """Run the config's `model_warmup`. As in a server, only an error counts. Raises Fault."""
        source, signature = self.gateway.source, self.gateway.signature
        for position, sample in enumerate(source.config.model_warmup):
            rows = sample.batch_size if signature.max_batch_size else min(sample.batch_size, 1)
            try:
                for _ in range(max(1, sample.count) if rows else 0):
                    inputs = sample_inputs(source, signature, sample)
                    requests = [Request(0, inputs, (), Options()) for _ in range(rows)]
                    for answer in self.gateway.run_batch(requests):
                        if not wait_for(answer.ended.wait, DEFAULT_TIMEOUT_SECS):
                            hint = "see what that line waits for"
                            raise Fault(self._runtime.explain_stall(DEFAULT_TIMEOUT_SECS, hint))
                        for error in filter(None, (each.error for each in answer.responses)):
                            raise Fault(error)
            except (Fault, OSError, ValueError) as error:
                raise warm_up_failure(source, signature, position, error) from None

    def _has_stopped(self, within_secs: float) -> bool:
        if self._thread.is_alive():
            self._thread.join(within_secs)
        return not self._thread.is_alive()

    def _log(self, frame: Logged) -> None:
        self.logs.append(LogLine(frame.text).at_level(frame.level))
        # pytest shows this beside a failure, as a server's log would.
        text = "\n".join(map(printable, frame.text.splitlines()))
        with suppress(OSError, ValueError):  # The test may have closed the stream.
            sys.stderr.write(f"{frame.level}: {text}\n")


def _with_test_hint(finding: Finding) -> Finding:
    """Replace a hint that is meant for a client of the server."""
    if finding.code == UNARY_CALL_TO_STREAM.name and "decoupled_model" in finding.context:
        return replace(finding, hint="read a decoupled model's responses with `model.stream(...)`")
    if finding.code == SEQUENCE_NOT_STARTED.name:
        return replace(finding, hint="send it inside `with model.sequence() as sequence:`")
    return finding

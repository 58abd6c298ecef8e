"""Answers calls. Every response and every end of a request leaves the worker through here.

There are two ways to answer. `answer` gives the one response that `execute` returns, which leaves
in the batch's Executed frame. `send` gives a response at once, from any thread, as a response
sender does. Both run the output checks first, and copy the outputs, because models reuse buffers.

The worker itself ends a call with `fail` or `abandon`. Whichever thread gets there first ends the
call, and later attempts do nothing.
"""

from collections.abc import Sequence
from time import monotonic_ns

from ..findings.catalogue import lifecycles as codes
from ..findings.finding import Fault, Finding
from ..findings.places import Place
from ..protocol.events import FutureState
from ..protocol.frames import Counted, Dequeued, Enqueued, Parameters, Response
from ..protocol.tensors import to_bytes
from ..protocol.tokens import TokenUsage
from .backpressure import Backpressure
from .ledger import Ledger
from .link import Link
from .output_checks import OutputChecker
from .padding import trim_outputs
from .reporter import Reporter
from .sampling.sampler import Sampler
from .state import NamedArray, WorkerCall, WorkerState


class SendRefused(Exception):
    """Raised into the model to stop it from sending. The cause has been reported already."""


class Responder:
    """Sends the responses of calls, and ends each call exactly once."""

    def __init__(
        self,
        link: Link,
        state: WorkerState,
        reporter: Reporter,
        ledger: Ledger,
        checker: OutputChecker,
        backpressure: Backpressure,
        sampler: Sampler,
    ) -> None:
        self._link, self._state, self._reporter, self._ledger = link, state, reporter, ledger
        self._checker, self._backpressure, self._sampler = checker, backpressure, sampler
        self._model = reporter.model

    def answer(
        self,
        call: WorkerCall,
        outputs: Sequence[NamedArray],
        error: Finding | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        """Give the one response that `execute` returns. It leaves when `execute` is over."""
        if call.response_count or call.finalized:
            self._refuse_second_response(call, None)
        elif not call.ended:
            try:
                response = self._response(call, outputs, error, parameters, True)
            except Fault as fault:
                response = Response(call.id, None, fault.finding, True, monotonic_ns())
            self._close(call, "failed" if response.error else "done")
            if call.batch.executing:
                response.at_ns = call.batch.returned_ns or response.at_ns
                call.batch.returned.append(response)
            else:
                self._link.send(response)

    def send(
        self,
        call: WorkerCall,
        outputs: Sequence[NamedArray] | None,
        error: Finding | None,
        parameters: Parameters | None,
        final: bool,
        place: Place | None,
    ) -> None:
        """Send a response, the end, or both, from any thread. `place` is the line that sends.

        This may wait for a slow reader. It raises SendRefused if the model must stop sending.
        """
        decoupled = self._state.signature.decoupled
        if call.finalized:
            raise self._refuse_after_final(call, place)
        call.finalized = final
        call.last_sent_at = place
        self._state.last_send_ns = monotonic_ns()
        if call.stream_detectors is None and decoupled:
            call.stream_detectors = {}
        shared_thread = self._backpressure.note_sender(call)
        # This is read before the copy, since a response that took shared memory must be sent.
        was_cancelled = call.cancelled
        response = None
        if outputs is not None or error is not None:
            if call.response_count and not decoupled:
                raise self._refuse_second_response(call, place)
            call.response_count += 1
            try:
                response = self._response(call, outputs or (), error, parameters, final)
            except Fault as fault:
                # An exception would end a shared thread's other requests too. Such a thread
                # first gets the chance to see that this one is cancelled.
                spare = shared_thread and not call.ended
                self.fail(call, fault.finding)
                if spare:
                    return
                raise SendRefused(fault.finding.message) from None
        if final:
            if not (call.response_count or decoupled or call.cancelled):
                response = Response(call.id, None, self._no_response(place))
            response = response or call.held_response or Response(call.id, None)
            response.final, response.at_ns = True, monotonic_ns()
            self._end(call, response, "done")
        elif response is None:
            return
        elif not decoupled:
            # Its client gets one reply, so the response waits for FINAL.
            call.held_response = None if call.ended else response
        elif not was_cancelled:
            self._emit(call, response)
            if call.paused and (too_slow := self._backpressure.hold_back(call, response)):
                self.fail(call, too_slow)

    def mark_enqueued(self, call: WorkerCall, at_ns: int) -> None:
        """Say that a call waits in the model's own queue, so that the wait counts as queue time.

        Only a call's first wait counts.
        """
        call.enqueued = True
        call.batch.announce(self._link)
        self._link.send(Enqueued(call.id, at_ns))

    def mark_dequeued(self, call: WorkerCall, at_ns: int) -> None:
        """Say when the wait that `mark_enqueued` began was over, if there was one."""
        if call.enqueued:
            now_ns = monotonic_ns()
            call.batch.progress_ns, call.enqueued = now_ns, False
            self._link.send(Dequeued(call.id, min(at_ns, now_ns)))

    def count_tokens(self, call: WorkerCall, usage: TokenUsage) -> None:
        """Give a call's tokens so far. The last count must come before the call's end."""
        self._link.send(Counted(call.id, usage))

    def fail(self, call: WorkerCall, finding: Finding) -> None:
        """End the request on the model's behalf. To the model, it looks cancelled."""
        call.cancelled = True
        self._end(call, Response(call.id, None, finding, True, monotonic_ns()), "failed")

    def abandon(self, call: WorkerCall, finding: Finding) -> None:
        """End a request whose sender is gone."""
        if call.cancelled:
            self._end(call, Response(call.id, None), "cancelled")
            return
        response = call.held_response or Response(call.id, None, finding)
        if call.held_response:  # The answer is complete, so the client gets it.
            response.warnings = [*(response.warnings or ()), finding.with_severity("warning")]
        response.final, response.at_ns = True, monotonic_ns()
        self._end(call, response, "leaked")

    def _response(
        self,
        call: WorkerCall,
        outputs: Sequence[NamedArray],
        error: Finding | None,
        parameters: Parameters | None,
        final: bool,
    ) -> Response:
        """Make a response from checked copies of the outputs. Raise Fault if it is refused."""
        if error is not None:
            # Models often catch every exception, so an error of their own may hide a CUDA fault.
            self._reporter.retire_if_cuda_is_lost(error, error.message)
            return Response(call.id, None, error, final, monotonic_ns(), parameters)
        warnings: list[Finding] = []
        if self._state.signature.trims:
            outputs = trim_outputs(self._state, call, outputs)
        tensors = self._checker.check(call, outputs, warnings)
        # Only a response that is sure to be sent may take a block of shared memory.
        leaves_now = not call.cancelled and (final or self._state.signature.decoupled)
        copy = self._link.copy_out if leaves_now else to_bytes
        for tensor in tensors:
            if tensor.datatype != "BYTES":
                tensor.data = copy(tensor.data, tensor.datatype)
        now_ns = monotonic_ns()
        return Response(call.id, tensors, None, final, now_ns, parameters, warnings or None)

    def _emit(self, call: WorkerCall, response: Response) -> None:
        call.batch.progress_ns = self._state.progress_ns = response.at_ns
        call.batch.announce(self._link)
        self._link.send(response)

    def _end(self, call: WorkerCall, response: Response, outcome: FutureState) -> None:
        if self._close(call, outcome):
            self._emit(call, response)

    def _close(self, call: WorkerCall, outcome: FutureState) -> bool:
        """Mark a call as ended, and return False if it had ended already."""
        # `pop` is atomic, so only one thread gets to end the call.
        if self._state.calls.pop(call.id, None) is None:
            return False
        call.ended = True
        if call.profile is not None:  # It goes first, so the trace has it when the client asks.
            self._sampler.publish(call)
        call.batch.calls.remove(call)
        if call.held_response or call.failure or call.kept_sender:
            call.held_response = call.failure = call.kept_sender = None
        if call.sender is not None:
            call.sender_ref = None
            self._ledger.close(call.sender, outcome)
        return True

    def _no_response(self, place: Place | None) -> Finding:
        finding = self._reporter.finding(
            codes.NO_RESPONSE,
            f"model `{self._model}` sent the FINAL flag with no response, but it is not decoupled, "
            "so its client needs exactly one",
            "send a response or an error first; to say that there is nothing, send empty tensors",
        )
        return self._reporter.places.point(finding, place)

    def _refuse_after_final(self, call: WorkerCall, place: Place | None) -> SendRefused:
        finding = self._reporter.finding(
            codes.SEND_AFTER_FINAL,
            f"model `{self._model}` used a response sender after the FINAL flag, so its client "
            f"got a stream that was closed after {call.response_count} of its responses",
            "set FINAL only on the last response, or send it alone at the end",
            final_sent_at=self._reporter.places.show(call.last_sent_at),
        )
        self._reporter.report(self._reporter.places.point(finding, place), (call.id,))
        return SendRefused(finding.message)

    def _refuse_second_response(self, call: WorkerCall, place: Place | None) -> SendRefused:
        finding = self._reporter.finding(
            codes.TOO_MANY_RESPONSES,
            f"model `{self._model}` gave more than one response to a request, but is not decoupled",
            "to stream, add `model_transaction_policy { decoupled: true }` to its config.pbtxt; "
            "otherwise either send one response or return it",
        )
        finding = self._reporter.places.point(finding, place or call.last_sent_at)
        if call.ended:
            self._reporter.report(finding, (call.id,))
        self.fail(call, finding)
        return SendRefused(finding.message)

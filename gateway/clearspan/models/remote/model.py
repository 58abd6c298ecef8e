"""A model whose calls go to other servers, each as one gRPC call.

Each call gets a task, which picks an endpoint, sends the request, and passes the responses to the
call. A unary model uses ModelInfer, and a decoupled one a ModelStreamInfer of its own. Cancelling
the call cancels the task. Pausing it stops the reading, so gRPC's flow control holds the remote
server back.

A request is tried on another endpoint only if it is known not to have started: there was no
connection, or the remote refused it at admission. Anything else might run it twice.

A sequence's state is in one remote worker, so all its requests go to the endpoint that took its
START. They are sent one at a time, because separate gRPC calls could overtake one another.
"""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any

import grpc

from clearspan_engines.findings.catalogue.remotes import REMOTE_ERROR, REMOTE_UNAVAILABLE
from clearspan_engines.findings.catalogue.requests import SEQUENCE_EXPIRED, SERVER_STOPPING
from clearspan_engines.findings.catalogue.tensors import NAN_OUTPUT
from clearspan_engines.findings.finding import Code, Fault, Finding
from clearspan_engines.protocol.frames import SEQUENCE_END, SEQUENCE_START, Response
from clearspan_engines.protocol.signature import Signature
from clearspan_engines.protocol.tensors import Tensor, holds_nan

from ... import kserve
from ...calls import Call
from ...tasks import start_task
from ...tracing import relay
from ...tracing.recorder import Recorder, internal_error
from ...tracing.records import BatchFact, ServedModel
from ...tracing.waits import begin_wait, end_wait
from ..model import Model
from .endpoints import Endpoint, Endpoints, Target
from .errors import read_failure

_MAX_SEQUENCES = 1 << 16
# A sequence that is idle this long counts as ended, since the remote server never reports expiry.
_ABANDONED_NS = 3600 * 10**9
_STREAM_METADATA = (
    ("triton_grpc_error", "true"),
    (kserve.ONE_TRACE, "true"),
    (relay.TOKENS, "true"),
)
# The margin lets the client's own deadline pass first, so that the trace reports that one.
_DEADLINE_MARGIN_SECS = 0.05


@dataclass(slots=True)
class _RemoteExecution:
    task: asyncio.Task[None]
    may_read: asyncio.Event

    def cancel(self) -> None:
        self.task.cancel()

    def pause(self, paused: bool) -> None:
        (self.may_read.clear if paused else self.may_read.set)()


@dataclass(slots=True)
class _PinnedSequence:
    """A sequence's endpoint, its latest call's task, and a task that outlasts all its calls."""

    endpoint: Endpoint | None = None
    latest: asyncio.Task[None] | None = None
    all_ended: asyncio.Task[None] | None = None
    called_ns: int = 0


class RemoteModel(Model):
    """Forwards calls to the `endpoints` that serve the `target` model."""

    def __init__(
        self,
        signature: Signature,
        config: Any,
        digest: str,
        recorder: Recorder,
        target: Target,
        endpoints: Endpoints,
    ) -> None:
        super().__init__(signature, config, digest, recorder)
        self._target = target
        self._endpoints = endpoints
        self._sequences: OrderedDict[int | str, _PinnedSequence] = OrderedDict()
        self._open: set[Call] = set()

    def is_up(self) -> bool:
        return bool(self._endpoints.ready())

    def endpoint_counts(self) -> tuple[int, int]:
        """Count the endpoints that are ready, and all of them."""
        return len(self._endpoints.ready()), len(self._endpoints)

    async def close(self) -> None:
        for call in list(self._open):
            if call.execution is not None:
                call.execution.cancel()
                call.fail(self._finding(SERVER_STOPPING, "was unloaded", "send it again"))
        await self._endpoints.close()

    def has_open_sequences(self) -> bool:
        latest = next(reversed(self._sequences.values()), None)
        return latest is not None and monotonic_ns() - latest.called_ns < _ABANDONED_NS

    def _start(self, call: Call, now_ns: int) -> None:
        sequence = earlier = None
        if id := call.options.sequence_id:
            sequence = self._sequences.setdefault(id, _PinnedSequence())
            self._sequences.move_to_end(id)
            earlier, sequence.called_ns = sequence.all_ended, now_ns
            if len(self._sequences) > _MAX_SEQUENCES:
                self._sequences.popitem(last=False)
        call.step.queued = True
        may_read = asyncio.Event()
        task = start_task(self._run(call, sequence, earlier, may_read))
        call.execution = _RemoteExecution(task, may_read)
        call.execution.pause(bool(call.paused_since_ns))
        self._open.add(call)
        task.add_done_callback(lambda _: self._open.discard(call))
        if sequence is not None:
            sequence.latest = task
            # A call that is cancelled as it waits must not let the next overtake earlier ones.
            sequence.all_ended = start_task(_wait_for_all([earlier, task] if earlier else [task]))

    async def _run(
        self,
        call: Call,
        sequence: _PinnedSequence | None,
        earlier: asyncio.Task[None] | None,
        may_read: asyncio.Event,
    ) -> None:
        options = call.options
        try:
            if earlier is not None and not earlier.done():
                begin_wait(call.step, "sequence_order", monotonic_ns())
                await asyncio.wait([earlier])
                end_wait(call.step, "sequence_order", monotonic_ns())
            await _wait_out_backpressure(call)
            await self._try_endpoints(call, sequence, may_read)
        except Exception as error:
            call.fail(error.finding if isinstance(error, Fault) else internal_error(error))
        finally:
            is_last = sequence is not None and sequence.latest is asyncio.current_task()
            if is_last and options.flags & SEQUENCE_END:
                self._sequences.pop(options.sequence_id, None)

    async def _try_endpoints(
        self, call: Call, sequence: _PinnedSequence | None, may_read: asyncio.Event
    ) -> None:
        pinned = sequence.endpoint if sequence and not call.options.flags & SEQUENCE_START else None
        if pinned is not None and pinned.problem:
            why = f"lost {pinned.address}, and with it sequence {call.options.sequence_id!r}"
            raise Fault(self._finding(SEQUENCE_EXPIRED, why, "start it again with sequence_start"))
        tried: list[Endpoint] = []
        refusal = None
        while endpoint := pinned or self._endpoints.pick(tried):
            tried.append(endpoint)
            if sequence is not None:
                sequence.endpoint = endpoint
            try:
                return await self._send(call, endpoint, may_read)
            except grpc.aio.AioRpcError as error:
                self._read_trailers(call, endpoint, error.trailing_metadata())
                context = {"version": self.version, "endpoint": endpoint.address}
                failure = read_failure(error, self.name, self._target.model, **context)
            if failure.unreachable:
                self._endpoints.mark(endpoint, failure.unreachable)
            if pinned or not failure.never_started or call.response_count:
                raise Fault(failure.finding)
            call.note("retry", monotonic_ns(), endpoint=endpoint.address, code=failure.finding.code)
            refusal = refusal if failure.unreachable else failure.finding
        raise Fault(refusal or no_endpoint(self.name, self._endpoints))

    async def _send(self, call: Call, endpoint: Endpoint, may_read: asyncio.Event) -> None:
        target, step = self._target, call.step
        step.instance, step.batch = endpoint.address, BatchFact(0, 1, call.rows, "remote")
        step.begun_ns = monotonic_ns()
        request = kserve.infer_request(
            target.model, target.version, call.inputs, call.outputs, call.options
        )
        step.called_ns = monotonic_ns()
        # An earlier attempt may have been refused by another server.
        step.served_by, step.served_tokens = (), None
        metadata = (
            *target.metadata,
            ("traceparent", call.traceparent()),
            *relay.request_metadata(call.record, self.recorder.server, call.baggage()),
        )
        timeout = None
        if deadline_ns := call.deadline_ns():
            timeout = max(0, deadline_ns - monotonic_ns()) / 1e9 + _DEADLINE_MARGIN_SECS
        if self.signature.decoupled:
            rpc = endpoint.stub.ModelStreamInfer(
                iter([request]), metadata=metadata + _STREAM_METADATA, timeout=timeout
            )
        else:
            rpc = endpoint.stub.ModelInfer(request, metadata=metadata, timeout=timeout)
        endpoint.outstanding += 1
        try:
            if self.signature.decoupled:
                await self._read_stream(call, endpoint, rpc, may_read)
            else:
                message = await rpc
                step.served_by = _named_in(message)
                self._read_trailers(call, endpoint, await rpc.trailing_metadata())
                step.returned_ns = monotonic_ns()
                call.respond(self._response(call, endpoint, message, final=True))
            now_ns = monotonic_ns()
            self.statistics.add_batch(call.rows, step.called_ns, step.called_ns, now_ns, now_ns)
        finally:
            endpoint.outstanding -= 1
            rpc.cancel()

    async def _read_stream(
        self, call: Call, endpoint: Endpoint, rpc: Any, may_read: asyncio.Event
    ) -> None:
        """Pass a stream's responses on. It carries one request, so its end is the call's end."""
        named: tuple[ServedModel, ...] = ()
        async for message in rpc:
            if not named:
                named = _named_in(message.infer_response)
                # A clearspan node gives its digests only in the trailers. If the stream is cut
                # short, a list without them would look like a different deploy.
                if "span_id" not in message.infer_response.parameters:
                    call.step.served_by = named
            if message.error_message:
                problem = f"failed at {endpoint.address}: {message.error_message}"
                raise Fault(self._finding(REMOTE_ERROR, problem, "look at that server's log"))
            call.respond(self._response(call, endpoint, message.infer_response, final=False))
            await may_read.wait()
        call.step.served_by = named
        self._read_trailers(call, endpoint, await rpc.trailing_metadata())
        call.respond(Response(0, None))

    def _response(self, call: Call, endpoint: Endpoint, message: Any, *, final: bool) -> Response:
        try:
            outputs = kserve.read_outputs(message)
        except ValueError as error:
            problem = f"got a response from {endpoint.address} that is not whole: {error}"
            raise Fault(self._finding(REMOTE_ERROR, problem, "fix that server's model")) from None
        wanted = call.outputs or self.signature.outputs
        outputs = [tensor for tensor in outputs if tensor.name in wanted]
        parameters = kserve.read_parameters(message.parameters)
        parameters.pop("triton_final_response", None)
        if counted := parameters.pop(relay.TOKENS, None):
            call.step.served_tokens = relay.parse_tokens(counted, call.step.called_ns)
        if "span_id" in parameters and "trace_id" in parameters:
            del parameters["trace_id"]
            self._link_remote_trace(call, endpoint, parameters.pop("span_id"))
        warnings = [self._nan(tensor, endpoint) for tensor in outputs if holds_nan(tensor)]
        return Response(0, outputs, None, final, 0, parameters or None, warnings or None)

    def _read_trailers(self, call: Call, endpoint: Endpoint, trailers: Any) -> None:
        if not trailers:
            return
        self._link_remote_trace(call, endpoint, trailers.get("x-span-id"))
        if listed := trailers.get(relay.SERVED_BY):
            call.step.served_by = relay.parse_served_by(listed)
        if counted := trailers.get(relay.TOKENS):
            call.step.served_tokens = relay.parse_tokens(counted, call.step.called_ns)

    def _link_remote_trace(self, call: Call, endpoint: Endpoint, span_id: object) -> None:
        """Note the id of the remote server's span in the call's trace, once."""
        if span_id:
            attributes = {"endpoint": endpoint.address, "span_id": str(span_id)[:16]}
            if not any(event.attributes == attributes for event in call.step.events or ()):
                call.note("remote", monotonic_ns(), **attributes)

    def _nan(self, tensor: Tensor, endpoint: Endpoint) -> Finding:
        return self._finding(
            NAN_OUTPUT,
            f"got NaN in output `{tensor.name}`, although none of its inputs has any",
            "look for an overflow, 0/0, or the log or root of a negative number",
            tensor=tensor.name,
            endpoint=endpoint.address,
        )

    def _finding(self, code: Code, predicate: str, hint: str, **context: Any) -> Finding:
        message = f"remote model `{self.name}` {predicate}"
        return code(message, hint, model=self.name, version=self.version, **context)


def _named_in(response: Any) -> tuple[ServedModel, ...]:
    """Return the model that a response says it is from, which is all that Triton tells."""
    name, version = response.model_name, response.model_version
    return (relay.served_model(name, version),) if name else ()


async def _wait_out_backpressure(call: Call) -> None:
    resumed = asyncio.Event()
    while call.must_wait(resumed.set):
        begin_wait(call.step, "backpressure", monotonic_ns())
        await resumed.wait()
        end_wait(call.step, "backpressure", monotonic_ns())
        resumed.clear()


def no_endpoint(model: str, endpoints: Endpoints) -> Finding:
    """Make the finding for a remote model that has nowhere to send a request."""
    return REMOTE_UNAVAILABLE(
        f"remote model `{model}` has no endpoint that is ready: {endpoints.problems()}",
        "check its `endpoint` parameter, which takes gRPC ports, and that those servers are up",
        model=model,
    )


async def _wait_for_all(tasks: list[asyncio.Task[None]]) -> None:
    """Wait without returning the tasks, which would keep a sequence's whole history alive."""
    await asyncio.wait(tasks)

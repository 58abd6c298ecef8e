"""ModelInfer, and what it shares with the requests of a stream."""

import asyncio
from time import monotonic_ns
from typing import Any

from clearspan_engines.contract.findings import Fault, Finding
from clearspan_engines.contract.frames import Response
from clearspan_engines.contract.tensors import Tensor

from ...kserve import read_parameters
from ...tracing.ids import parse_traceparent
from ...tracing.records import Record
from ..exchange import OFF_LOOP_BINARY_BYTES, Exchange
from ..gateway import Gateway
from ..inference import forwarded, read_options
from . import messages
from .intake import Intake
from .status import GRPC_STATUS, abort, id_trailers

SERVICE = "inference.GRPCInferenceService"
_ROUTE = f"{SERVICE}/ModelInfer"
_LARGE_REPLY_BYTES = 1 << 20


class GrpcExchange(Exchange):
    __slots__ = ()

    async def accept(self, data: bytes, metadata: dict[str, Any]) -> None:
        """Read a message and submit it. Raises Fault."""
        if self.done:  # a shutdown ended it while it was arriving
            return
        gateway, settings = self.gateway, self.gateway.settings
        request, raw = messages.parse_request(data)
        name, version = request.model_name, request.model_version
        self.identify(name, request.id)
        self.model = gateway.repository.find(name, version)
        self.claim.grow(name, len(data))
        if len(data) > OFF_LOOP_BINARY_BYTES and messages.is_read_by_element(request):
            inputs = await asyncio.to_thread(
                messages.read_inputs, request, raw, gateway.regions, settings
            )
            self.model = gateway.repository.find(name, version)  # a reload may have retired it
        else:
            inputs = messages.read_inputs(request, raw, gateway.regions, settings)
        parameters = read_parameters(request.parameters)
        if pattern := settings.grpc_header_forward_pattern:
            parameters |= forwarded(metadata.items(), pattern, gateway.access.secret_headers)
        if request.outputs:
            self.wishes = messages.read_wishes(request, gateway.regions)
        if not self.done:
            self._submit(inputs, parameters)

    def _submit(self, inputs: list[Tensor], parameters: dict[str, Any]) -> None:
        self.submit(inputs, read_options(self.request_id, parameters), streaming=False)


def deadline_ns(context: Any) -> int:
    left_secs = context.time_remaining()
    return 0 if left_secs is None else min(2**63 - 1, monotonic_ns() + int(left_secs * 1e9))


def why_cancelled(context: Any) -> tuple[str, str]:
    """The reason in words, and the status."""
    left_secs = context.time_remaining()
    # The client's clock runs out first, and its cancellation may beat the server's timer.
    if left_secs is not None and left_secs < 0.05:
        return "its deadline passed", "DEADLINE_EXCEEDED"
    return "the client cancelled it", "CANCELLED"


class _Unary(GrpcExchange):
    __slots__ = ("reply",)

    def __init__(self, gateway: Gateway, record: Record) -> None:
        super().__init__(gateway, record)
        self.reply: asyncio.Future[bytes | Finding] = asyncio.get_running_loop().create_future()

    def write_response(self, outputs: list[Tensor] | None, response: Response) -> None:
        outputs = outputs or []
        parts = [
            messages.describe_outputs(self.model.name, self.model.version, outputs, self.wishes)
        ]
        if self.request_id or response.parameters:
            parts.append(messages.describe_request(self.request_id, response.parameters))
        self._settle(b"".join(parts + messages.raw_contents(outputs, self.wishes)))
        self.finish("OK")

    def write_error(self, finding: Finding, *, final: bool) -> None:
        self._settle(finding)
        self.finish(GRPC_STATUS[finding.status].name, finding)

    def _settle(self, reply: bytes | Finding) -> None:
        if not self.reply.done():  # a cancellation may be on its way to the handler
            self.reply.set_result(reply)


async def model_infer(gateway: Gateway, intake: Intake, _requests: Any, context: Any) -> bytes:
    metadata = dict(context.invocation_metadata())
    header = metadata.get("traceparent")
    record = gateway.recorder.begin(
        "grpc", _ROUTE, "", parse_traceparent(header) if header else None
    )
    record.deadline_ns = deadline_ns(context)
    exchange = _Unary(gateway, record)
    try:
        try:
            if refusal := gateway.access.check_grpc("inference", metadata):
                raise Fault(refusal.finding)
            # No local here may hold the message: an abort's traceback keeps this frame alive.
            await exchange.accept(await intake.read(context), metadata)
        except Exception as error:
            exchange.fail(error)
        reply = await exchange.reply
    except asyncio.CancelledError:
        why, status = why_cancelled(context)
        if not record.model:  # gRPC refuses such a message itself, and does not tell us
            why += ", or its message was larger than --max-request-bytes"
        exchange.abandon(why, status)
        raise
    if isinstance(reply, Finding):
        await abort(context, reply, record)
    if len(reply) > _LARGE_REPLY_BYTES:  # it stays in memory until the client has read it
        claim = exchange.claim
        claim.keep(len(reply))
        context.add_done_callback(lambda _: claim.release())
    context.set_trailing_metadata(id_trailers(record))
    return reply

"""ModelInfer, and what it shares with the requests of a stream."""

import asyncio
from time import monotonic_ns
from typing import Any

from clearspan_engines.contract.findings import Finding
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
    __slots__ = ("_version",)

    def read(self, data: bytes, metadata: dict[str, Any]) -> tuple[list[Tensor], dict[str, Any]]:
        """Finds the model, and gives the inputs and the parameters. Raises Fault."""
        gateway = self.gateway
        request = messages.parse_request(data)
        name, self._version = request.model_name, request.model_version
        self.identify(name, request.id)
        self.model = gateway.repository.find(name, self._version)
        parameters = read_parameters(request.parameters)
        if pattern := gateway.settings.grpc_header_forward_pattern:
            parameters |= forwarded(metadata.items(), pattern, gateway.access.secret_headers)
        inputs = messages.read_inputs(request, gateway.regions, gateway.settings)
        if request.outputs:
            self.wishes = messages.read_wishes(request, gateway.regions)
        return inputs, parameters

    def charge(self, size: int) -> None:
        """The message's size counts too, since ids and parameters are kept like tensors."""
        if not self.done:
            self.claim.grow(self.model.name, size)

    async def read_large(
        self, data: bytes, metadata: dict[str, Any]
    ) -> tuple[list[Tensor], dict[str, Any]]:
        """The same on a thread, once there is room for so many bytes."""
        name, request_id = messages.peek_names(data)
        self.identify(name, request_id)
        if name and not self.done:
            self.claim.grow(name, len(data))
        inputs, parameters = await asyncio.to_thread(self.read, data, metadata)
        # A reload may have retired the model meanwhile.
        self.model = self.gateway.repository.find(self.model.name, self._version)
        return inputs, parameters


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
                raise refusal
            data = await intake.read(context)
            if len(data) > OFF_LOOP_BINARY_BYTES:
                inputs, parameters = await exchange.read_large(data, metadata)
            else:
                inputs, parameters = exchange.read(data, metadata)
            exchange.charge(len(data))
            exchange.submit(inputs, read_options(exchange.request_id, parameters), streaming=False)
            del inputs, data
        except Exception as error:
            exchange.fail(error)
        reply = await exchange.reply
    except asyncio.CancelledError:
        exchange.abandon(*why_cancelled(context))
        raise
    if isinstance(reply, Finding):
        await abort(context, reply, record)
    if len(reply) > _LARGE_REPLY_BYTES:  # it stays in memory until the client has read it
        claim = exchange.claim
        claim.keep(len(reply))
        context.add_done_callback(lambda _: claim.release())
    context.set_trailing_metadata(id_trailers(record))
    return reply

"""ModelInfer, and what it shares with the requests of a stream."""

import asyncio
from typing import Any

from clearspan_engines.contract.findings import Finding
from clearspan_engines.contract.frames import Response
from clearspan_engines.contract.tensors import Tensor

from ...tracing.ids import parse_traceparent
from ...tracing.records import Record
from ..exchange import Exchange
from ..gateway import Gateway
from ..inference import forwarded, read_options
from . import messages
from .status import GRPC_STATUS, abort, id_trailers

SERVICE = "inference.GRPCInferenceService"
_ROUTE = f"{SERVICE}/ModelInfer"


class GrpcExchange(Exchange):
    __slots__ = ()

    def read(self, data: bytes, metadata: dict[str, Any]) -> tuple[list[Tensor], dict[str, Any]]:
        """Finds the model, and gives the inputs and the parameters. Raises Fault."""
        gateway = self.gateway
        request = messages.parse_request(data)
        name = request.model_name
        self.identify(name, request.id)
        self.model = gateway.repository.find(name, request.model_version)
        parameters = messages.read_parameters(request.parameters)
        if pattern := gateway.settings.grpc_header_forward_pattern:
            parameters |= forwarded(metadata.items(), pattern)
        if request.outputs:
            self.wishes = messages.read_wishes(request, gateway.regions)
        return messages.read_inputs(request, gateway.regions), parameters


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


async def model_infer(gateway: Gateway, data: bytes, context: Any) -> bytes:
    metadata = dict(context.invocation_metadata())
    header = metadata.get("traceparent")
    record = gateway.recorder.begin(
        "grpc", _ROUTE, "", parse_traceparent(header) if header else None
    )
    exchange = _Unary(gateway, record)
    try:
        inputs, parameters = exchange.read(data, metadata)
        exchange.submit(inputs, read_options(exchange.request_id, parameters), streaming=False)
        del inputs, data
    except Exception as error:
        exchange.fail(error)
    try:
        reply = await exchange.reply
    except asyncio.CancelledError:
        exchange.abandon(*why_cancelled(context))
        raise
    if isinstance(reply, Finding):
        await abort(context, reply, record)
    context.set_trailing_metadata(id_trailers(record))
    return reply

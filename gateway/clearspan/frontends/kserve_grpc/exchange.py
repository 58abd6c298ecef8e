"""An inference request that came as a gRPC message, alone or on a stream."""

from functools import partial
from typing import Any

from clearspan_engines.protocol.tensors import Tensor

from ...kserve import read_parameters
from ...transport.grpc.reader import Message
from ..admission import Reservation
from ..exchange import Exchange
from ..inference import forwarded_headers
from ..offload import TooHeavyError
from . import messages
from .rpc import Metadata

SERVICE = "inference.GRPCInferenceService"
_TRANSPORT_METADATA = (b":", b"grpc-", b"content-type")

_DecodedMessage = tuple[list[Tensor], dict[str, Any], int]  # The int is the message's size.


class GrpcExchange(Exchange):
    """Decodes a ModelInferRequest. A subclass submits it, and writes the responses."""

    __slots__ = ()

    def accept(self, message: Message, reservation: Reservation | None, metadata: Metadata) -> None:
        """Read a message and submit it, at once unless it is large."""
        self.reservation = reservation or self.reservation
        if self.context.settings.loads_on_demand:
            self.allow_retry(partial(self.accept, message, None, metadata), len(message.data))
        try:
            try:
                decoded = self._decode(message, metadata)
            except TooHeavyError:
                model = self.record.model or messages.leading_names(message)[0]
                self.reservation.hold(len(message.data), model)
                self.read_later(model, partial(self._decode, message, metadata), self._admit_later)
            else:
                self._admit(decoded)
        except Exception as error:
            self.fail(error)

    def _submit(self, inputs: list[Tensor], parameters: dict[str, Any]) -> None:
        raise NotImplementedError

    def _decode(self, message: Message, metadata: Metadata) -> _DecodedMessage:
        context, settings = self.context, self.context.settings
        data = messages.unpacked(message, settings)
        request, contents = messages.parse_request(data, settings)
        name, self.asked_version = request.model_name, request.model_version
        self.identify(name, request.id)
        self.signature = context.core.describe(name, self.asked_version)
        inputs = messages.read_inputs(request, contents, context.regions, settings)
        parameters = read_parameters(request.parameters)
        if pattern := settings.grpc_header_forward_pattern:
            parameters |= forwarded_headers(
                _caller_metadata(metadata), pattern, context.access.secret_headers
            )
        if request.outputs:
            self.requested = messages.read_requested_outputs(request, context.regions)
        return inputs, parameters, len(data)

    def _admit(self, decoded: _DecodedMessage) -> None:
        """Count the decoded message against its model's budget, and submit it."""
        inputs, parameters, size = decoded
        self.reservation.hold(size, self.signature.model)
        self._submit(inputs, parameters)

    def _admit_later(self, decoded: _DecodedMessage) -> None:
        # A reload may have replaced the model while the message was decoded.
        self.signature = self.context.core.describe(self.signature.model, self.asked_version)
        self._admit(decoded)


def _caller_metadata(metadata: Metadata) -> Metadata:
    """Keep the text metadata that the caller set, and drop what its gRPC library added."""
    return {
        name: value
        for name, value in metadata.items()
        if not (name.startswith(_TRANSPORT_METADATA) or name.endswith(b"-bin") or name == b"te")
    }

"""Sends captured calls to a server: over HTTP, or over gRPC if they stream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .errors import ReplayError
from .outgoing import OutgoingCall
from .over_grpc import GrpcUnreachableError, send_over_grpc
from .over_http import send_over_http


@dataclass(frozen=True)
class ReplaySender:
    """A blocking client of one server. `grpc_url` is called only if gRPC is needed."""

    url: str  # This is the HTTP address. Without one, every call goes over gRPC.
    grpc_url: Callable[[], str]
    api_key: str
    timeout_secs: float
    binary: bool = True  # The server has Triton's extension for binary tensors over HTTP.
    grpc_hint: str = "A stream is replayed over gRPC. Give that address with --grpc-url."

    def send(self, calls: Sequence[OutgoingCall]) -> None:
        """Send calls in order, close enough together to share a batch, and wait for them all."""
        if self.url and not any(call.streams for call in calls):
            send_over_http(self.url, calls, self.api_key, self.timeout_secs, binary=self.binary)
            return
        try:
            send_over_grpc(self.grpc_url(), calls, self.api_key, self.timeout_secs)
        except GrpcUnreachableError as error:
            raise ReplayError(f"{error} {self.grpc_hint}".rstrip()) from None

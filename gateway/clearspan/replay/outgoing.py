"""A request that is sent again, and what its HTTP and gRPC senders share."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from clearspan_engines.protocol.frames import Options
from clearspan_engines.protocol.tensors import Tensor

from .errors import ReplayError


@dataclass
class OutgoingCall:
    """One request to send. Responses go to `on_response`, and a failure is left in `error`."""

    model: str
    version: str
    inputs: list[Tensor]
    outputs: tuple[str, ...]
    options: Options
    streams: bool
    on_response: Callable[[list[Tensor]], None]
    max_responses: int | None = None  # A stream is cancelled once it has given this many.
    # The client chooses the trace ID, so that the trace can be found even if no response comes.
    trace_id: str = field(default_factory=lambda: secrets.token_hex(16))
    error: str = ""
    code: str = ""  # This is the error's finding code, which only clearspan's HTTP routes give.
    timed_out: bool = False

    def headers(self, api_key: str) -> dict[str, str]:
        key = {"authorization": f"Bearer {api_key}"} if api_key else {}
        return key | {"traceparent": f"00-{self.trace_id}-{secrets.token_hex(8)}-00"}

    def give_up(self, timeout_secs: float) -> None:
        self.error, self.timed_out = f"no answer within {timeout_secs:g} s", True


def needs_key() -> ReplayError:
    return ReplayError("The server refuses this inference. Give its key with --api-key.")

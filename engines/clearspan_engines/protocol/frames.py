"""The messages between the gateway and a worker.

A packet is a 4-byte length and a msgpack list of frames. There are two sockets. The worker's main
thread reads work from the first. The second, the side socket, carries what must arrive while
`execute` is running: cancellations, pauses and answers. All that the worker says goes back on the
side socket, in order: on the first, each read by the gateway would wake the main thread in vain.
"""

import struct
from typing import Any

from msgspec import Struct

from ..findings.finding import Finding
from .events import Event, LogLevel
from .queries import QueryToGateway, QueryToWorker
from .signature import Signature
from .structs import plain_writes
from .tensors import Tensor

PACKET_LENGTH = struct.Struct("<I")
SEQUENCE_START, SEQUENCE_END = 1, 2

Parameters = dict[str, bool | int | float | str]


class Options(Struct, array_like=True, gc=False):
    """What a request carries beside its tensors. Ensembles pass it on to each step."""

    id: str = ""
    parameters: Parameters | None = None
    sequence_id: int | str = 0
    flags: int = 0
    priority: int = 0
    timeout_us: int = 0


class Request(Struct, array_like=True, gc=False):
    call: int
    inputs: list[Tensor]
    outputs: tuple[str, ...]  # those that were asked for; empty for all
    options: Options


class Limits(Struct, frozen=True):
    stall_secs: float = 30.0
    max_response_bytes: int = 1 << 30
    max_runaway_bytes: int = 64 << 20
    max_stream_buffer_bytes: int = 64 << 20
    require_gpu: bool = False
    error_text: str = "full"


class Frame(Struct, array_like=True, gc=False, tag=True):
    pass


# To the worker's main thread.


class Load(Frame):
    """Import the model. The worker answers Imported, or LoadFailed."""

    engine: str
    model: str
    version: str
    directory: str  # the model's folder, which holds the version's
    label: str  # how findings show that folder
    instance: str
    device_kind: str
    device_id: int
    config: dict[str, Any]
    complete_config: bool
    limits: Limits


class Initialize(Frame):
    """Set the model up under its final config. The worker answers Ready, or LoadFailed."""

    config: dict[str, Any]
    signature: Signature


class Execute(Frame):
    batch: int
    requests: list[Request]


class Stop(Frame):
    pass


# From the worker.


class Imported(Frame):
    config: dict[str, Any] | None  # if the model completed it


class Ready(Frame):
    has_readiness_check: bool


class LoadFailed(Frame):
    finding: Finding


class Unfit(Frame):
    """The worker cannot serve any more, and waits to be replaced."""

    finding: Finding


class Begun(Frame):
    """Goes before whatever a batch says while its `execute` is still running."""

    batch: int
    begun_ns: int
    called_ns: int  # when the inputs were ready, and the model was called


@plain_writes
class Response(Frame):
    """Tensors, an error, or neither if it is only the end. BLS answers take this form too."""

    call: int
    outputs: list[Tensor] | None
    error: Finding | None = None
    final: bool = True
    at_ns: int = 0
    parameters: Parameters | None = None
    warnings: list[Finding] | None = None


class Executed(Frame):
    """The instance can take the next batch. Requests may stay open beyond this."""

    batch: int
    begun_ns: int
    called_ns: int
    returned_ns: int
    ended_ns: int  # when the outputs had been checked and copied
    responses: list[Response]  # those that `execute` returned
    rescheduled: list[int]  # calls that ask to be queued again
    has_futures: bool  # if not, nothing more will be said about the calls that it answered


class Noted(Frame):
    calls: tuple[int, ...]  # empty if it belongs to the instance
    event: Event


class Reported(Frame):
    """A finding that does not end a request."""

    calls: tuple[int, ...]
    finding: Finding


class Logged(Frame):
    calls: tuple[int, ...]
    at_ns: int
    level: LogLevel
    source: str  # stdout, stderr or logger
    text: str


class Invoke(Frame):
    """A call to another model (BLS). Its responses come back under `request.call`."""

    calls: tuple[int, ...]
    model: str
    version: str
    request: Request
    streaming: bool
    holds_instance: bool  # the worker takes no other batch until the call is answered
    where: str
    blocks_loop: bool = False  # nor can it start one, even after this batch's `execute`


# In both directions: to the worker for its calls, to the gateway for BLS calls.


class Cancel(Frame):
    call: int


class Pause(Frame):
    call: int
    paused: bool


class Ask(Frame):
    """A question or an order off the hot path. With an id of 0 it gets no Answer."""

    id: int
    query: QueryToWorker | QueryToGateway


class Answer(Frame):
    id: int
    value: Any = None
    error: str | None = None


WorkFrame = Load | Initialize | Execute | Stop
SideFrame = Response | Cancel | Pause | Ask | Answer
WorkerFrame = (
    Imported
    | Ready
    | LoadFailed
    | Unfit
    | Begun
    | Executed
    | Noted
    | Reported
    | Logged
    | Invoke
    | SideFrame
)

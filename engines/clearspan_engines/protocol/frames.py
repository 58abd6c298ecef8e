"""The messages between the gateway and a worker.

A packet is a 4-byte length and a msgpack list of frames. Packets travel on two sockets. The
worker's main thread reads from the work socket. The side socket carries what must arrive while
`execute` is running: cancellations, pauses and answers. All that the worker says goes back on the
side socket, in order: on the work socket, each read by the gateway would wake the main thread in
vain. A third socket carries only descriptors, for `input_loans.py`.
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
from .tokens import TokenUsage
from .values import ValueRange

PACKET_LENGTH = struct.Struct("<I")
# These bytes, which begin no packet, carry the descriptors of an instance that is to be a thread.
NEW_THREAD = PACKET_LENGTH.pack(0)
SEQUENCE_START, SEQUENCE_END = 1, 2  # These are the bits of `Options.flags`.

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
    """One request of a batch. `outputs` names the requested outputs, and is empty for all."""

    call: int
    inputs: list[Tensor]
    outputs: tuple[str, ...]
    options: Options


class Limits(Struct, frozen=True):
    """The server's flags that a worker needs. Each field has the name of its flag."""

    stall_secs: float = 30.0
    max_response_bytes: int = 1 << 30
    max_runaway_bytes: int = 64 << 20
    max_stream_buffer_bytes: int = 64 << 20
    profile_after_ms: int = 20
    require_gpu: bool = False
    error_text: str = "full"
    redact: bool = False
    media_host: tuple[str, ...] = ()


class Frame(Struct, array_like=True, gc=False, tag=True):
    """A message between the gateway and a worker."""


# These frames go to the worker's main thread.


class Load(Frame):
    """Import the model. The worker answers Imported, or LoadFailed.

    `directory` is the model's folder, which holds the version's. `label` is how findings show it.
    `shared_by` counts the active instances that are threads of this process, and is 0 if the
    process is this instance's own. `threads` is its share of the cores, and is 0 if it has all.
    """

    engine: str
    model: str
    version: str
    directory: str
    label: str
    instance: str
    device_kind: str
    device_id: int
    config: dict[str, Any]
    complete_config: bool
    limits: Limits
    shared_by: int = 0
    threads: int = 0


class Initialize(Frame):
    """Set the model up under its final config. The worker answers Ready, or LoadFailed."""

    config: dict[str, Any]
    signature: Signature


class Execute(Frame):
    """Run one batch. The worker answers Executed."""

    batch: int
    requests: list[Request]


class Stop(Frame):
    """Finalize the model and exit."""


# These frames come from the worker.


class ThreadStarted(Frame):
    """The instance runs on this thread. faulthandler uses `ident`, and the kernel `native_id`."""

    ident: int
    native_id: int


class Imported(Frame):
    """The model has been imported. `config` is None unless the model completed it."""

    config: dict[str, Any] | None


class Ready(Frame):
    """The model is initialized, and can take batches."""

    has_readiness_check: bool


class LoadFailed(Frame):
    """The model cannot be loaded, and the worker is about to exit."""

    finding: Finding


class Unfit(Frame):
    """The worker cannot serve any more, and waits to be replaced."""

    finding: Finding


class Begun(Frame):
    """A batch has started. This precedes whatever it sends while its `execute` is running.

    `called_ns` is when the inputs were ready and the model was called.
    """

    batch: int
    begun_ns: int
    called_ns: int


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
    """The instance can take the next batch. Requests may stay open beyond this.

    `responses` are those that `execute` returned, and `ended_ns` is when they had been checked and
    copied. `rescheduled` lists the calls that ask to be queued again. Unless the batch
    `has_futures`, nothing more will be said about the calls that it answered.
    """

    batch: int
    begun_ns: int
    called_ns: int
    returned_ns: int
    ended_ns: int
    responses: list[Response]
    rescheduled: list[int]
    has_futures: bool


class Enqueued(Frame):
    """A call that has begun now waits in the model's own queue, such as vLLM's."""

    call: int
    at_ns: int


class Dequeued(Frame):
    """The model took a call from its own queue at `at_ns`, which may be a while ago."""

    call: int
    at_ns: int


class Counted(Frame):
    """A call's tokens so far, which replace any that it was sent before."""

    call: int
    usage: TokenUsage


class Noted(Frame):
    """An event for the traces of `calls`, or for the instance if there are none."""

    calls: tuple[int, ...]
    event: Event


class Profiled(Frame):
    """The profile of `calls` so far, which replaces any that they were sent before."""

    calls: tuple[int, ...]
    event: Event


class Reported(Frame):
    """A finding that does not end a request."""

    calls: tuple[int, ...]
    finding: Finding


class Measured(Frame):
    """The ranges of the model's tensors, over the calls sampled in an interval.

    `call` is any call that is still open. The gateway reads the model's version and hash from it.
    """

    call: int
    first_ns: int
    last_ns: int
    ranges: list[ValueRange]


class Logged(Frame):
    """Text that the model printed or logged. `source` names its origin, such as stdout."""

    calls: tuple[int, ...]
    at_ns: int
    level: LogLevel
    source: str
    text: str


class Invoke(Frame):
    """A call to another model (BLS), on behalf of `calls`. Responses come under `request.call`.

    The gateway finds deadlocks from two flags. With `holds_instance`, the worker takes no other
    batch until the call is answered. With `blocks_loop`, the call blocks the event loop, so no
    batch can start even after this one's `execute` has returned.
    """

    calls: tuple[int, ...]
    model: str
    version: str
    request: Request
    streaming: bool
    holds_instance: bool
    where: str
    blocks_loop: bool = False


# These go both ways: to the worker about its calls, and to the gateway about BLS calls.


class Cancel(Frame):
    """Nobody wants the rest of this call's responses."""

    call: int


class Pause(Frame):
    """The reader of this call's stream has fallen behind, or has caught up again."""

    call: int
    paused: bool


class Ask(Frame):
    """A query, which is anything other than inference. With an id of 0 it gets no Answer."""

    id: int
    query: QueryToWorker | QueryToGateway


class Answer(Frame):
    """The result of the Ask that had this id."""

    id: int
    value: Any = None
    error: str | None = None


WorkFrame = Load | Initialize | Execute | Stop
SideFrame = Response | Cancel | Pause | Ask | Answer
WorkerFrame = (
    ThreadStarted
    | Imported
    | Ready
    | LoadFailed
    | Unfit
    | Begun
    | Executed
    | Enqueued
    | Dequeued
    | Counted
    | Noted
    | Profiled
    | Reported
    | Measured
    | Logged
    | Invoke
    | SideFrame
)

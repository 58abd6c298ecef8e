"""The messages between the scheduler and a front-end process. Each side reads them in order."""

from typing import Any

from msgspec import Struct

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.events import LogLevel
from clearspan_engines.protocol.frames import Frame, Parameters
from clearspan_engines.protocol.tensors import Tensor

from ...core import Submit
from ...tracing.records import Record, Step

# These go to the scheduler.


class FrontendReady(Frame):
    """The process has started, and can take connections."""


class Announce(Frame):
    """Open or update the record of a request that has not been submitted."""

    record: Record


class AwaitLoad(Frame):
    """See `Core.load`. The request has been announced."""

    span_id: str


class SubmitCall(Frame):
    """Start a request, which was decoded with the models of this `generation` of the mirror."""

    request: Submit
    generation: int
    reserved_bytes: int
    stream_id: int  # This is 0 unless the request came down a gRPC stream.
    wants_steps: bool


class CancelCall(Frame):
    """See `Core.cancel`."""

    span_id: str
    reason: Finding


class PauseCall(Frame):
    """See `Core.pause`."""

    span_id: str
    paused: bool


class EndCall(Frame):
    """See `Core.end`."""

    span_id: str
    status: str
    error: Finding | None


class ReportFinding(Frame):
    """Record a finding. With a `span_id`, it is a warning about that request."""

    finding: Finding
    span_id: str = ""


class RoomChanged(Frame):
    """Answers have been read, or the list of the streams whose readers are behind has changed."""

    streams_behind: frozenset[int]


class LoanReturned(Frame):
    """The front end has finished with a `Loan`."""

    id: int


class Question(Frame):
    """Ask what a route other than inference answers. `pickled` holds the request."""

    id: int
    port: str
    pickled: Tensor


class WithdrawQuestion(Frame):
    """The client that asked has gone."""

    id: int


class Pong(Frame):
    """The answer to a Ping."""

    number: int


class FrontendLog(Frame):
    """A line for the server's log."""

    level: LogLevel
    event: str
    fields: dict[str, Any]


# These go to a front-end process.


class Configure(Frame):
    """This is the first message. It has the secrets, which a command line would show to others."""

    pickled: bytes


class NewConnection(Frame):
    """Serve the next descriptor."""

    port: str


class ModelsChanged(Frame):
    """Replace some listings. They are pickled, since a folder's name need not be valid Unicode."""

    generation: int
    pickled: bytes


class RegionAdded(Frame):
    """The next descriptor is that of a client's shared-memory region."""

    name: str
    key: str
    offset: int
    byte_size: int


class RegionRemoved(Frame):
    """A client has unregistered a region. An empty name means all of them."""

    name: str


class LoadEnded(Frame):
    """The answer to AwaitLoad. Unless there is a `refusal`, the mirror has the model by now."""

    span_id: str
    refusal: Finding | None


class Rerouted(Frame):
    """The models have changed since the request was decoded, and this version has taken it."""

    span_id: str
    version: str


class Loan(Struct, array_like=True, gc=False):
    """The data of the output at `index` is this part of the next descriptor's file."""

    id: int
    index: int
    offset: int
    size: int


class CallResponse(Frame):
    """A response. `is_refusal` marks an error that came while the request was being submitted."""

    span_id: str
    outputs: list[Tensor] | None
    loans: list[Loan] | None
    error: Finding | None
    final: bool
    parameters: Parameters | None
    is_refusal: bool
    steps: list[Step] | None


class SlotWaitChanged(Frame):
    """A request on a gRPC stream has begun, or ceased, to wait for a sequence slot."""

    span_id: str
    is_waiting: bool


class QuestionAnswered(Frame):
    """`pickled` holds the answer to a Question, or its finding."""

    id: int
    pickled: Tensor


class Ping(Frame):
    """Ask for a Pong, which shows that each side has read all that the other sent before."""

    number: int


class Drain(Frame):
    """Finish the open requests and exit. A second one says not to wait for them."""


ToScheduler = (
    FrontendReady
    | Announce
    | AwaitLoad
    | SubmitCall
    | CancelCall
    | PauseCall
    | EndCall
    | ReportFinding
    | RoomChanged
    | LoanReturned
    | Question
    | WithdrawQuestion
    | Pong
    | FrontendLog
)
ToFrontend = (
    Configure
    | NewConnection
    | ModelsChanged
    | RegionAdded
    | RegionRemoved
    | LoadEnded
    | Rerouted
    | CallResponse
    | SlotWaitChanged
    | QuestionAnswered
    | Ping
    | Drain
)

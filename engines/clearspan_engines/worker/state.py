"""The data that the parts of a worker share: its batches, calls, futures and failures.

The executor makes a `WorkerBatch` for each Execute frame, and a `WorkerCall` for each request in
it. A call is open for as long as it is in `WorkerState.calls`, and only the responder removes it.
A batch may outlive its `execute`, because the tasks and threads that it started can still answer.

Several threads read this data without a lock, so copy a list or a dict before iterating over it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from time import monotonic_ns
from typing import Any

from msgspec import Struct, field
from numpy import ndarray

from ..findings.finding import Finding
from ..findings.places import Place
from ..protocol.events import FutureKind, FutureState
from ..protocol.frames import Begun, Options, Request, Response
from ..protocol.signature import Signature, recast
from ..protocol.structs import plain_writes
from ..protocol.tensors import DTYPES, Array, Shape, Tensor, to_array
from .link import Link
from .profile import Profile
from .shared_objects import SharedObjects

# Tasks inherit this variable, and the hooks carry it into threads.
current_batch: ContextVar[WorkerBatch | None] = ContextVar("current_batch", default=None)


class WorkerState:
    """What this worker is doing now."""

    def __init__(self, model: str, version: str, shared: SharedObjects | None = None) -> None:
        self.shared = shared or SharedObjects()
        self.signature = Signature(model, version, {}, {})  # The Initialize frame replaces it.
        self.calls: dict[int, WorkerCall] = {}
        self.executing: WorkerBatch | None = None
        self.loading = True
        # This thread loads the model and calls `execute`. A worker on a thread changes it.
        self.main_thread = threading.main_thread()
        self.progress_ns = monotonic_ns()
        self.last_send_ns = 0
        # An engine sets this when it knows why memory has just grown, so that is not called a leak.
        self.growth_is_explained = False
        # This has a byte for each input that the worker may borrow, which is 1 while it does.
        self.loan_flags: Sequence[int] = ()
        # These are the axes of each trimmed output that have been seen not to follow its input.
        self.untrimmed_axes: dict[str, set[int]] = {}
        # These are the ids of unanswered queries, and of BLS calls that belong to no batch.
        self.gateway_waits: set[int] = set()
        # The watchdog sets this while it dozes, and the executor then calls it to wake it.
        self.before_batch: Callable[[], None] | None = None

    def open_batches(self) -> set[WorkerBatch]:
        """Return the batches that are executing or still have an open call."""
        batches = {call.batch for call in list(self.calls.values())}
        if executing := self.executing:
            batches.add(executing)
        return batches


@plain_writes
class WorkerBatch(Struct, eq=False):
    """One call of the engine's `execute`, and all the work that it starts.

    `calls` holds the calls that are still open, and `ids` all that it began with. `returned` holds
    the responses that will leave in the Executed frame. `live` holds its unfinished tasks, threads
    and jobs. `none_reason` says why a lookup gave the model None, in case it then fails on that.
    """

    id: int
    begun_ns: int
    called_ns: int
    progress_ns: int
    calls: list[WorkerCall] = field(default_factory=list)
    ids: tuple[int, ...] = ()
    returned_ns: int = 0
    executing: bool = True
    announced: bool = False
    returned: list[Response] = field(default_factory=list)
    live: dict[int, TrackedFuture] = field(default_factory=dict)
    future_count: int = 0
    failure: FutureFailure | None = None
    read_a_failure: bool = False
    open_bls_calls: int = 0
    stalled: bool = False
    none_reason: str = ""

    def is_idle(self) -> bool:
        """Return whether none of its own code is running or waiting to run."""
        return not self.executing and not self.live

    def is_active(self) -> bool:
        """Return whether it is unfinished, or finished less than a second ago."""
        return self.executing or bool(self.calls) or monotonic_ns() - self.progress_ns < 10**9

    def announce(self, link: Link) -> None:
        """Tell the gateway, once, that this batch has begun. It must precede any other frame."""
        if not self.announced:
            self.announced = True
            link.post(Begun(self.id, self.begun_ns, self.called_ns))


@plain_writes
class WorkerCall(Struct, eq=False):
    """One request inside the worker. An engine answers it through the `Responder`.

    `rows` is 0 unless the model batches. `finalized` means that the model has sent FINAL, and
    `ended` that the gateway has been told of the end, which may come first. `sender` is the
    ledger's entry for the object through which the model answers, and `sender_ref` refers to that
    object weakly. `kept_sender` keeps it alive between the iterations of a rescheduled request.
    `held_response` is a response of a model that is not decoupled, which waits for FINAL.
    The calls of a batch share one `profile`, unless they were rescheduled. `profile_ended` is set
    once a cancelled call has had its last sample. `enqueued` is set while the call waits in the
    model's own queue. `padded_shapes` has the shapes that `pad_inputs` gave its batch.
    """

    id: int
    batch: WorkerBatch
    inputs: list[Tensor]
    requested_outputs: tuple[str, ...]
    options: Options
    rows: int = 0
    cancelled: bool = False
    paused: bool = False
    rescheduled: bool = False
    ended: bool = False
    finalized: bool = False
    response_count: int = 0
    buffered_bytes: int = 0
    sender: TrackedFuture | None = None
    sender_ref: weakref.ref[Any] | None = None
    kept_sender: Any = None
    failure: FutureFailure | None = None
    last_sent_at: Place | None = None
    held_response: Response | None = None
    stream_detectors: dict[tuple[str, str], Any] | None = None
    profile: Profile | None = None
    profile_ended: bool = False
    enqueued: bool = False
    padded_shapes: dict[str, Shape] | None = None

    def __repr__(self) -> str:  # The default would show the tensors' values.
        return f"<call {self.id}>"

    def rejoin(self, batch: WorkerBatch, request: Request) -> None:
        """Move a rescheduled call to the batch of its next iteration."""
        self.batch.calls.remove(self)
        self.batch, self.rescheduled, self.inputs = batch, False, request.inputs
        self.requested_outputs, self.options = request.outputs, request.options
        if self.profile is not None:  # The other calls that share it may join other batches.
            self.profile = self.profile.copy()

    def take_inputs(self, signature: Signature) -> dict[str, Array]:
        """Return the inputs as private, writable arrays, in the shapes that the model expects."""
        specs = signature.inputs
        arrays = {}
        for tensor in self.inputs:
            shape, data = tensor.shape, tensor.data
            spec = specs.get(tensor.name)
            if spec is not None and spec.reshape is not None:
                shape = recast(shape, spec.shape, spec.reshape)
            if tensor.datatype == "BYTES":
                array = to_array(tensor).reshape(shape)
            else:
                buffer = bytearray(data) if type(data) is bytes else data
                array = ndarray(shape, DTYPES[tensor.datatype], buffer)
            arrays[tensor.name] = array
            tensor.data = None  # This frees its block. Findings still need the shape.
        return arrays


class NamedArray:
    """A tensor as an engine hands it over, with the model's line that made it, if there is one."""

    # The name is called `label`, because `name` is a method of the subclass `pb_utils.Tensor`.
    __slots__ = ("array", "label", "made_at")

    def __init__(self, label: str, array: Array, made_at: Place | None = None) -> None:
        self.label = label
        self.array = array
        self.made_at = made_at


class TrackedFuture(Struct, eq=False):
    """An entry of the ledger: a task, a thread, a pool's job, a BLS call or a response sender.

    `place` is the line that made it. `batch` is None if it belongs to the instance, and `shown`
    says whether it appears in the traces of `calls`. `task` is a weak reference. `served` holds
    the first two calls for which its thread has sent responses.
    """

    id: int
    kind: FutureKind
    name: str
    place: Place | None
    batch: WorkerBatch | None
    calls: tuple[int, ...] = ()
    shown: bool = False
    state: FutureState = "created"
    task: Callable[[], Any] | None = None
    thread_id: int = 0
    served: tuple[int, ...] = ()


class FutureFailure(Struct, eq=False):
    """An exception that ended a future, and what is known of whether the model handled it.

    `calls` are those whose senders the future held. `unread` means that the exception lies in a
    `concurrent.futures.Future` that nobody has read. `task` is a weak reference.
    """

    future: TrackedFuture
    finding: Finding
    calls: list[WorkerCall]
    at_ns: int
    task: Callable[[], Any] | None
    unhandled: bool
    reported: bool
    unread: bool = False

    def concerns_model(self) -> bool:
        """Return whether it concerns the model, and not only some library's background work."""
        return bool(self.calls) or "where" in self.finding.context

    def is_unseen(self) -> bool:
        """Return whether no code has caught the exception or retrieved it from its task."""
        task = self.task() if self.task else None
        return self.unhandled or bool(task is not None and task._log_traceback)

    def served_many(self) -> bool:
        """Return whether the future worked for requests other than those that started it."""
        served = (*self.future.served, *(call.id for call in self.calls))
        return any(call not in self.future.calls for call in served)


def active_batch() -> WorkerBatch | None:
    """Return the batch that the running code works for, or None if the code has outlived it."""
    batch = current_batch.get()
    return batch if batch and batch.is_active() else None

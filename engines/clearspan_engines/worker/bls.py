"""What a model asks of the gateway: calls to other models (Triton's BLS), and queries.

The model's thread sends an Invoke or an Ask frame and waits. The thread that reads the side socket
hands the replies over with `deliver` and `answer`.
"""

import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from time import monotonic_ns

from ..findings.finding import Finding
from ..protocol.events import FutureState
from ..protocol.frames import Answer, Ask, Cancel, Invoke, Options, Pause, Request, Response
from ..protocol.queries import QueryToGateway
from ..protocol.tensors import Tensor, datatype_of, to_bytes, total_bytes
from .ledger import Ledger
from .link import Link
from .loop import LoopThread
from .output_checks import OutputChecker
from .reporter import Reporter
from .state import NamedArray, TrackedFuture, WorkerBatch, WorkerCall, WorkerState, active_batch

# A stream that the model does not read is paused at this many unread bytes.
_MAX_UNREAD_BYTES = 16 << 20
# Each response counts for this much beside its data, so that a stream of tiny ones is paused too.
_RESPONSE_OVERHEAD_BYTES = 4096


class BlsCall:
    """A call to another model, with the responses that the caller has yet to read."""

    def __init__(self, id: int, future: TrackedFuture, batch: WorkerBatch | None) -> None:
        self.id = id
        self.future = future
        self.batch = batch
        self.responses: SimpleQueue[Response] = SimpleQueue()
        self.answered: Future[None] = Future()  # The first response sets it.
        self.answered.set_running_or_notify_cancel()
        self.unread_bytes = 0
        self.paused = False
        self.discarding = False


class BlsClient:
    """Sends this worker's BLS calls and queries, and matches the gateway's replies to them."""

    def __init__(
        self,
        link: Link,
        state: WorkerState,
        reporter: Reporter,
        ledger: Ledger,
        checker: OutputChecker,
        loop: LoopThread,
    ) -> None:
        self._link, self._state, self._reporter, self._ledger = link, state, reporter, ledger
        self._checker, self._loop = checker, loop
        self._ids = itertools.count(1)
        self._queries: dict[int, Future[Answer]] = {}
        self._lock = threading.Lock()
        self._open: dict[int, BlsCall] = {}

    def invoke(
        self,
        model: str,
        version: str,
        inputs: Sequence[NamedArray],
        outputs: Sequence[str],
        options: Options,
        *,
        streaming: bool,
        blocking: bool,
        parent: WorkerCall | None,
    ) -> BlsCall:
        """Start a call to another model, on behalf of `parent` or else of the current batch."""
        tensors = self._encode(inputs)
        place = self._reporter.places.caller()
        future = self._ledger.open("call", model, place)
        batch = future.batch
        bls_call = BlsCall(next(self._ids), future, batch)
        self._open[bls_call.id] = bls_call
        if batch:
            batch.announce(self._link)
            with self._lock:
                batch.open_bls_calls += 1
        else:
            self._state.gateway_waits.add(bls_call.id)
        self._ledger.start(future)
        calls = (parent.id,) if parent else future.calls
        for named, tensor in zip(inputs, tensors, strict=True):
            # A tensor that the model only passes on was checked where it was made.
            if named.made_at and calls:
                for finding in self._checker.check_bls_input(named, tensor, model):
                    self._reporter.report(finding, calls)
        request = Request(bls_call.id, tensors, tuple(outputs), options)
        where = self._reporter.places.show(place)
        loop = self._loop
        blocks_loop = blocking and loop.runs_execute and threading.get_ident() == loop.thread_id
        holds = blocks_loop or self._holds_instance()
        self._link.send(
            Invoke(calls, model, version, request, streaming, holds, where, blocks_loop)
        )
        return bls_call

    def next_response(self, bls_call: BlsCall) -> Response:
        """Wait for the call's next response, and return it."""
        response = bls_call.responses.get()
        self._count_unread(bls_call, -response_cost(response))
        return response

    def cancel(self, bls_call: BlsCall) -> None:
        self._link.send(Cancel(bls_call.id))

    def discard(self, bls_call: BlsCall) -> None:
        """Drop the remaining responses. The call may have side effects, so it runs to its end."""
        bls_call.discarding = True
        self._count_unread(bls_call, -bls_call.unread_bytes)

    def deliver(self, response: Response) -> None:
        """Queue a response from the gateway for the thread that made the call."""
        bls_call = self._open[response.call]
        batch = bls_call.batch
        self._state.progress_ns = monotonic_ns()
        if batch:
            batch.progress_ns = self._state.progress_ns
        if response.final:
            del self._open[response.call]
            self._state.gateway_waits.discard(response.call)
            error = response.error
            self._ledger.close(bls_call.future, _outcome(error), error.message if error else "")
            if batch:
                with self._lock:
                    batch.open_bls_calls -= 1
        if not bls_call.discarding:
            self._count_unread(bls_call, response_cost(response))
            bls_call.responses.put(response)
        if not bls_call.answered.done():
            bls_call.answered.set_result(None)

    def tell(self, query: QueryToGateway) -> None:
        """Send a query that has no answer. It leaves with the next frame, or at the next tick."""
        self._link.post(Ask(0, query))

    def ask(self, query: QueryToGateway) -> Answer:
        """Send a query, and wait for its answer."""
        id = next(self._ids)
        answer = self._queries[id] = Future[Answer]()
        self._state.gateway_waits.add(id)
        self._link.send(Ask(id, query))
        return answer.result()

    def answer(self, answer: Answer) -> None:
        self._state.gateway_waits.discard(answer.id)
        self._queries.pop(answer.id).set_result(answer)

    def _holds_instance(self) -> bool:
        """Return whether the worker can take no other batch until the call is answered."""
        batch = active_batch()
        if batch is None or batch is not self._state.executing:
            return False
        # A decoupled `execute` need not wait for its tasks and threads. Any other has to, if it
        # is to return what they find.
        on_main_thread = threading.current_thread() is self._state.main_thread
        return on_main_thread or (
            not self._state.signature.decoupled and not any(call.sender for call in batch.calls)
        )

    def _encode(self, inputs: Sequence[NamedArray]) -> list[Tensor]:
        # Convert all of them first, since that may raise, and an unsent block is never freed.
        tensors = list(map(_as_tensor, inputs))
        for tensor in tensors:
            if tensor.datatype != "BYTES":
                tensor.data = self._link.copy_out(tensor.data, tensor.datatype)
        return tensors

    def _count_unread(self, bls_call: BlsCall, change: int) -> None:
        with self._lock:
            bls_call.unread_bytes += change
            limit = _MAX_UNREAD_BYTES // 2 if bls_call.paused else _MAX_UNREAD_BYTES
            paused = bls_call.unread_bytes > limit
            if paused != bls_call.paused:
                bls_call.paused = paused
                self._link.send(Pause(bls_call.id, paused))


def _as_tensor(named: NamedArray) -> Tensor:
    """Make a tensor whose data is still the model's array, unless its type is BYTES."""
    array, datatype = named.array, datatype_of(named.array.dtype)
    if datatype is None:
        raise TypeError(f"input `{named.label}` has the unsupported type {array.dtype}")
    data = to_bytes(array, datatype) if datatype == "BYTES" else array
    return Tensor(named.label, datatype, array.shape, data)


def _outcome(error: Finding | None) -> FutureState:
    if error is None:
        return "done"
    return "cancelled" if error.status == "CANCELLED" else "failed"


def response_cost(response: Response) -> int:
    """Estimate how many bytes of memory a response takes."""
    return _RESPONSE_OVERHEAD_BYTES + total_bytes(response.outputs or ())

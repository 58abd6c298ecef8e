"""What a model asks of the gateway: calls to other models (BLS), and questions."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import Future as Promise
from queue import SimpleQueue
from time import monotonic_ns
from typing import TYPE_CHECKING

from ..findings.finding import Finding
from ..protocol.events import FutureState
from ..protocol.frames import Answer, Ask, Cancel, Invoke, Options, Pause, Request, Response
from ..protocol.queries import QueryToGateway
from ..protocol.tensors import Tensor, datatype_of, to_bytes, total_bytes
from .ledger import Future, active_batch
from .output_checks import NamedArray

if TYPE_CHECKING:
    from .calls import Batch, Call
    from .context import Desk

# A stream that the model does not read is paused at this many unread bytes.
_MAX_UNREAD_BYTES = 16 << 20
_RESPONSE_OVERHEAD_BYTES = 4096


class BlsCall:
    def __init__(self, id: int, future: Future, batch: Batch | None) -> None:
        self.id = id
        self.future = future
        self.batch = batch
        self.responses: SimpleQueue[Response] = SimpleQueue()
        self.answered: Promise[None] = Promise()  # set by the first response
        self.answered.set_running_or_notify_cancel()
        self.unread_bytes = 0
        self.paused = False
        self.discarding = False


class BlsClient:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._ids = itertools.count(1)
        self._questions: dict[int, Promise[Answer]] = {}
        self._lock = threading.Lock()
        self.open: dict[int, BlsCall] = {}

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
        parent: Call | None,
    ) -> BlsCall:
        desk = self._desk
        tensors = self._encode(inputs)
        place = desk.places.caller()
        future = desk.ledger.open("call", model, place)
        batch = future.batch
        outcall = BlsCall(next(self._ids), future, batch)
        self.open[outcall.id] = outcall
        if batch:
            batch.announce(desk)
            with self._lock:
                batch.waits += 1
        desk.ledger.start(future)
        calls = (parent.id,) if parent else future.calls
        for named, tensor in zip(inputs, tensors, strict=True):
            # A tensor that it only passes on was checked where it was made.
            if named.made_at and calls:
                for finding in desk.checker.check_call_input(named, tensor.datatype, model):
                    desk.report(finding, calls)
        request = Request(outcall.id, tensors, tuple(outputs), options)
        where = desk.places.show(place)
        loop = desk.loop
        blocks_loop = blocking and loop.runs_execute and threading.get_ident() == loop.thread_id
        holds = blocks_loop or self._holds_instance()
        desk.link.send(Invoke(calls, model, version, request, streaming, holds, where, blocks_loop))
        return outcall

    def next_response(self, outcall: BlsCall) -> Response:
        response = outcall.responses.get()
        self._count_unread(outcall, -response_cost(response))
        return response

    def cancel(self, outcall: BlsCall) -> None:
        self._desk.link.send(Cancel(outcall.id))

    def discard(self, outcall: BlsCall) -> None:
        """Nobody will read the rest, but the call may have effects, so it runs to its end."""
        outcall.discarding = True
        self._count_unread(outcall, -outcall.unread_bytes)

    def deliver(self, response: Response) -> None:
        outcall = self.open[response.call]
        batch = outcall.batch
        self._desk.progress_ns = monotonic_ns()
        if batch:
            batch.progress_ns = self._desk.progress_ns
        if response.final:
            del self.open[response.call]
            error = response.error
            self._desk.ledger.close(outcall.future, _outcome(error), error.message if error else "")
            if batch:
                with self._lock:
                    batch.waits -= 1
        if not outcall.discarding:
            self._count_unread(outcall, response_cost(response))
            outcall.responses.put(response)
        if not outcall.answered.done():
            outcall.answered.set_result(None)

    def tell(self, query: QueryToGateway) -> None:
        """It leaves with the next response, or within a tick of the watchdog."""
        self._desk.link.post(Ask(0, query))

    def ask(self, query: QueryToGateway) -> Answer:
        id = next(self._ids)
        promise = self._questions[id] = Promise[Answer]()
        self._desk.link.send(Ask(id, query))
        return promise.result()

    def answer(self, answer: Answer) -> None:
        self._questions.pop(answer.id).set_result(answer)

    def waiting_outside_batches(self) -> bool:
        return bool(self._questions) or any(not o.batch for o in list(self.open.values()))

    def _holds_instance(self) -> bool:
        batch = active_batch()
        if batch is None or batch is not self._desk.executing:
            return False
        # A decoupled `execute` need not wait for its tasks and threads. Any other has to, if it
        # is to return what they find.
        on_main_thread = threading.current_thread() is threading.main_thread()
        return on_main_thread or (
            not self._desk.signature.decoupled and not any(call.sender for call in batch.calls)
        )

    def _encode(self, inputs: Sequence[NamedArray]) -> list[Tensor]:
        # What can raise comes first: a block of shared memory that is never sent is never freed.
        tensors = list(map(_as_tensor, inputs))
        for tensor in tensors:
            if tensor.datatype != "BYTES":
                tensor.data = self._desk.link.copy_out(tensor.data, tensor.datatype)
        return tensors

    def _count_unread(self, outcall: BlsCall, change: int) -> None:
        with self._lock:
            outcall.unread_bytes += change
            limit = _MAX_UNREAD_BYTES // 2 if outcall.paused else _MAX_UNREAD_BYTES
            paused = outcall.unread_bytes > limit
            if paused != outcall.paused:
                outcall.paused = paused
                self._desk.link.send(Pause(outcall.id, paused))


def _as_tensor(named: NamedArray) -> Tensor:
    """Its data is still the model's array, unless it is BYTES."""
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
    return _RESPONSE_OVERHEAD_BYTES + total_bytes(response.outputs or ())

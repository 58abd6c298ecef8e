"""Triton's sequence batcher: a sequence keeps a slot on one instance, and runs a request at a time.

A slot is an index on an instance. Under the Direct strategy that index is also the sequence's row
in every batch, so empty rows before it are padded with fillers. Under Oldest, slots only limit how
many sequences an instance has at once.

A sequence is always in one of four states, and `_advance` moves it between them:

- In `_backlog`, it waits for a slot. Its requests count against the server's byte budget.
- In `_runnable`, it has a slot and a queued request, and waits for `take`.
- While it has a `running` call, it waits for `executed`. With implicit state it also waits for
  `answered`, because the response carries the next request's state.
- In `_idle_since_ns`, it waits for its client, and is dropped if that takes too long.

The slot is freed when the END request has run. A sequence that loses a request or its worker would
give wrong answers from then on, so it is dropped whole. The reason is remembered, to explain the
refusal of its later requests.
"""

import heapq
import itertools
from collections import OrderedDict, deque
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from msgspec.structs import replace

from clearspan_engines.findings.catalogue import requests as codes
from clearspan_engines.findings.finding import Code, Fault, Finding, clip
from clearspan_engines.protocol.frames import (
    SEQUENCE_END,
    SEQUENCE_START,
    Options,
    Request,
    Response,
)
from clearspan_engines.protocol.signature import Signature
from clearspan_engines.protocol.tensors import Tensor

from ..calls import Account, Call
from ..tracing.waits import SHAPE_SPLIT_EVENT, begin_wait, end_wait
from .controls import Controls, zeros
from .policy import BatchPolicy, Take, Waiting, layout_of, plan_batch
from .scheduler import Dispatch, Refusals, Scheduler

_MAX_REMEMBERED_DROPS = 4096
# State is copied so that it holds no block of shared memory, unless the copy would take too long.
_MAX_COPIED_STATE_BYTES = 16 << 20
_FIRST_GENERATED_ID = 1 << 62


class _DropReason(Enum):
    """Why a sequence was dropped. Each value completes the finding's message."""

    CANCELLED = "one of its requests was cancelled"
    IDLE = "it was idle for longer than max_sequence_idle_microseconds ({idle_us})"
    NO_ROOM = "there was no room for one of its requests while it waited for a slot"
    WORKER_LOST = "the worker that held its state was lost"


@dataclass(eq=False)
class _SequenceState:
    """One sequence that has started and is not over.

    - `slot` is its index and its instance's, or None while it is in the backlog.
    - `is_open` is true until its END request has been accepted.
    - `awaits_state` means that `execute` has returned, but the running call has not answered.
    - `has_state` means that the call has answered, though `preserve_ordering` may hold the
      response.
    - `slot_waits` has the account of each request that is counted as waiting for a slot.
    - `was_backlogged` means that the traces of its queued requests show a wait for a slot.
    """

    id: int | str
    queue: deque[Call] = field(default_factory=deque)
    slot: tuple[int, int] | None = None
    is_open: bool = True
    running: Call | None = None
    awaits_state: bool = False
    has_state: bool = False
    state: dict[str, Tensor] = field(default_factory=dict)
    slot_waits: list[Account] = field(default_factory=list)
    was_backlogged: bool = False


class Backlog(NamedTuple):
    """How many sequences wait for a slot, and the first request of the one that is next."""

    size: int
    oldest: Call


class SlotHolder(NamedTuple):
    """A sequence that has a slot. `idle_ns` is 0 while it has a request."""

    id: int | str
    idle_ns: int


class SequenceBatcher(Scheduler):
    """Batches the requests of sequences. `settings` is the config's `sequence_batching`."""

    sends_ahead = False
    gathers = has_deadlines = follows_calls = True

    def __init__(
        self, signature: Signature, settings: Any, instances: int, controls: Controls
    ) -> None:
        self._signature = signature
        self._controls = controls
        self._ragged = frozenset(spec.name for spec in signature.inputs.values() if spec.ragged)
        self._idle_us: int = settings.max_sequence_idle_microseconds
        self._is_iterative: bool = settings.iterative_sequence
        self._is_direct = not settings.HasField("oldest")
        # An iterative model with no controls could not tell a filler from a request.
        self._fills_gaps = self._is_direct and (not self._is_iterative or settings.control_input)
        rows = max(1, signature.max_batch_size)
        if self._is_direct:
            slots, direct = rows, settings.direct
            # Any batch that is full enough is a preferred one.
            min_rows = max(1, round(direct.minimum_slot_utilization * rows))
            delay_ns = direct.max_queue_delay_microseconds * 1000
            self._policy = BatchPolicy(rows, frozenset(range(min_rows, rows + 1)), delay_ns)
        else:
            oldest = settings.oldest
            slots = oldest.max_candidate_sequences or rows
            delay_ns = oldest.max_queue_delay_microseconds * 1000
            self._policy = BatchPolicy(rows, frozenset(oldest.preferred_batch_size), delay_ns)
        # In this heap low indices come first, so sequences spread over instances with few gaps.
        self._free_slots = list(itertools.product(range(slots), range(instances)))
        self._avoided_slots: list[tuple[int, int]] = []
        self._sequences: dict[int | str, _SequenceState] = {}
        self._sequence_of: dict[Call, _SequenceState] = {}
        self._backlog: OrderedDict[_SequenceState, None] = OrderedDict()
        self._runnable: list[dict[_SequenceState, Waiting]] = [{} for _ in range(instances)]
        self._idle_since_ns: OrderedDict[_SequenceState, int] = OrderedDict()
        self._dropped: OrderedDict[int | str, _DropReason] = OrderedDict()
        # These are the queued calls of sequences that were dropped. The next `expire` returns them.
        self._refusals: Refusals = []
        # These calls have just got a slot. The next `expire`, which is told the time, records that.
        self._given_slots: list[Call] = []
        self._due_ns: dict[int, int] = {}
        self.size = 0
        self._generated_ids = itertools.count(_FIRST_GENERATED_ID)

    def add(self, call: Call, now_ns: int) -> None:
        if self._is_iterative and not call.options.sequence_id:
            call.options = replace(
                call.options, sequence_id=next(self._generated_ids), flags=SEQUENCE_START
            )
        id, flags = call.options.sequence_id, call.options.flags
        sequence = self._sequences.get(id)
        self._validate(call, sequence)
        is_new = sequence is None
        sequence = sequence or _SequenceState(id)
        if sequence.slot is None and not self._free_slots:
            self._admit_to_backlog(sequence, call)
        if is_new:
            self._sequences[id] = sequence
            self._dropped.pop(id, None)
            self._backlog[sequence] = None
        starts, ends = bool(flags & SEQUENCE_START), bool(flags & SEQUENCE_END)
        call.note("sequence", now_ns, id=clip(str(id), 128), start=starts, end=ends)
        if sequence.slot is None and not self._free_slots:
            sequence.was_backlogged = True
            begin_wait(call.step, "sequence_slot", now_ns)
        if sequence.running or sequence.queue:
            begin_wait(call.step, "sequence_order", now_ns)
        sequence.is_open = not ends
        sequence.queue.append(call)
        self._sequence_of[call] = sequence
        self.size += 1
        self._advance(sequence, now_ns)

    def remove(self, call: Call) -> Refusals:
        """Drop the call's whole sequence, unless the call runs and its answer is not needed."""
        sequence = self._sequence_of.get(call)
        if sequence is None or (call is sequence.running and not self._loses_state(sequence, call)):
            return []
        refusals = self._drop(sequence, _DropReason.CANCELLED)
        return [refusal for refusal in refusals if refusal[0] is not call]

    def take(self, instance: int, now_ns: int, *, ahead: bool = False) -> Dispatch | None:
        runnable = self._runnable[instance]
        oldest_first = []
        for waiting in runnable.values():
            if waiting.call.must_wait(self.resume):
                begin_wait(waiting.call.step, "backpressure", now_ns)
            else:
                oldest_first.append(waiting)
        if not oldest_first:
            return None
        oldest_first.sort(key=lambda waiting: waiting.arrived_ns)
        layout = oldest_first[0].layout
        unlike = [waiting.call for waiting in oldest_first if waiting.layout != layout]
        if self._is_direct and unlike:  # Requests of another shape do not hold up the rest.
            oldest_first = [waiting for waiting in oldest_first if waiting.layout == layout]
        plan = plan_batch(oldest_first, now_ns, self._policy)
        if not isinstance(plan, Take):
            self._due_ns[instance] = plan.due_ns
            return None
        if self._is_direct and unlike:
            plan.calls[0].note(SHAPE_SPLIT_EVENT, now_ns)
        sequences = [self._sequence_of[call] for call in plan.calls]
        if self._is_direct:
            sequences.sort(key=lambda sequence: sequence.slot or (0, 0))
        calls: list[Call] = []
        requests: list[Request] = []
        for sequence in sequences:
            del runnable[sequence]
            call = sequence.running = sequence.queue.popleft()
            sequence.has_state = False
            self.size -= 1
            while self._fills_gaps and sequence.slot and len(requests) < sequence.slot[0]:
                requests.append(self._filler(call))
            calls.append(call)
            requests.append(self._request(sequence, call))
        # A full batch had no room, and one of a preferred size is as large as the config asks.
        is_complete = plan.reason in ("full", "preferred_size") and not self._is_direct
        left_out = unlike[0].input_facts if unlike and not is_complete else None
        return Dispatch(calls, plan.reason, requests, self._policy.max_delay_ns, left_out)

    def put_back(self, calls: Sequence[Call]) -> Refusals:
        refusals = []
        for call in calls:
            sequence = self._sequence_of.get(call)
            if sequence is None:  # It was dropped while this call was on its way to a worker.
                id = call.options.sequence_id
                refusals.append((call, self._expired(id, _DropReason.CANCELLED)))
                continue
            sequence.running, sequence.awaits_state = None, False
            sequence.queue.appendleft(call)
            self.size += 1
            self._advance(sequence, call.arrived_ns)
        return refusals

    def waiting(self) -> list[Call]:
        queued = [call for sequence in self._sequences.values() for call in sequence.queue]
        return queued + [call for call, _ in self._refusals]

    def has_open_sequences(self) -> bool:
        return bool(self._sequences)

    def expire(self, now_ns: int) -> Refusals:
        while self._idle_since_ns:
            sequence, since_ns = next(iter(self._idle_since_ns.items()))
            if now_ns - since_ns < self._idle_us * 1000:
                break
            self._drop(sequence, _DropReason.IDLE)
        while self._given_slots:
            end_wait(self._given_slots.pop().step, "sequence_slot", now_ns)
        refusals, self._refusals = self._refusals, []
        return refusals

    def next_deadline_ns(self, now_ns: int) -> int | None:
        deadlines = [due_ns for due_ns in self._due_ns.values() if due_ns > now_ns]
        if self._idle_since_ns:
            deadlines.append(next(iter(self._idle_since_ns.values())) + self._idle_us * 1000)
        return min(deadlines, default=None)

    def answered(self, call: Call, response: Response) -> None:
        """Keep a response's state outputs for the next request, and hide the undeclared ones."""
        inputs = self._controls.state_inputs
        if not inputs:
            return
        sequence = self._sequence_of.get(call)
        if response.outputs:
            for tensor in response.outputs:
                if sequence and (name := inputs.get(tensor.name)):
                    is_small = len(tensor.data) <= _MAX_COPIED_STATE_BYTES
                    data = bytes(tensor.data) if is_small else tensor.data
                    sequence.state[name] = Tensor(name, tensor.datatype, tensor.shape, data)
            wanted = call.outputs or self._signature.outputs
            response.outputs = [tensor for tensor in response.outputs if tensor.name in wanted]
        if sequence and response.final:
            sequence.has_state = True
            was_executed, sequence.awaits_state = sequence.awaits_state, False
            if was_executed:
                self._finish_call(sequence, call, response.at_ns)

    def executed(self, call: Call, now_ns: int, *, again: bool) -> bool:
        sequence = self._sequence_of.get(call)
        again = again and self._is_iterative and not call.ended
        if again:
            call.options = replace(call.options, flags=call.options.flags & ~SEQUENCE_START)
            call.note("rescheduled", now_ns)
            self._refusals += self.put_back([call])
            return True
        if sequence is None:
            return False
        if self._is_iterative and not sequence.queue:
            sequence.is_open = False
        if self._controls.state_inputs and not (call.ended or sequence.has_state):
            sequence.awaits_state = True
        else:
            self._finish_call(sequence, call, now_ns)
        return False

    def instance_lost(self, instance: int) -> Refusals:
        """Drop the sequences on an instance, except those that are about to start afresh."""
        refusals = []
        for sequence in list(self._sequences.values()):
            starts_afresh = sequence.queue and sequence.queue[0].options.flags & SEQUENCE_START
            on_it = sequence.slot is not None and sequence.slot[1] == instance
            if on_it and (sequence.running or not starts_afresh):
                refusals += self._drop(sequence, _DropReason.WORKER_LOST)
        return refusals

    def avoid(self, instances: Container[int]) -> None:
        """Set these instances' slots aside, and move their unstarted sequences to the backlog."""
        slots = [*self._free_slots, *self._avoided_slots]
        for sequence in reversed(self._sequences.values()):
            if sequence.slot is not None and sequence.slot[1] in instances:
                self._runnable[sequence.slot[1]].pop(sequence, None)
                slots.append(sequence.slot)
                sequence.slot = None
                self._backlog[sequence] = None
                self._backlog.move_to_end(sequence, last=False)
                with suppress(Fault):  # These were admitted, so they stay even if there is no room.
                    for call in sequence.queue:
                        self._begin_slot_wait(sequence, call)
        self._avoided_slots = [slot for slot in slots if slot[1] in instances]
        self._free_slots = sorted(slot for slot in slots if slot[1] not in instances)
        self._fill_slots()

    def abandon(self, id: int | str) -> Refusals:
        """Drop a sequence whose client will send no more, without waiting for it to expire."""
        sequence = self._sequences.get(id)
        return self._drop(sequence, _DropReason.CANCELLED) if sequence else []

    def backlog(self) -> Backlog | None:
        """Describe the sequences that wait for a slot, unless a lost worker is the reason."""
        first = next(iter(self._backlog), None)
        if first is None or not first.queue or self._avoided_slots:
            return None
        return Backlog(len(self._backlog), first.queue[0])

    def slot_holders(self, now_ns: int) -> list[SlotHolder]:
        """List the sequences that have a slot."""
        return [
            SlotHolder(sequence.id, now_ns - self._idle_since_ns.get(sequence, now_ns))
            for sequence in self._sequences.values()
            if sequence.slot is not None
        ]

    def _loses_state(self, sequence: _SequenceState, running: Call) -> bool:
        """Say whether a later request needs the state that a cancelled call would have returned."""
        is_last = running.options.flags & SEQUENCE_END
        return bool(self._controls.state_inputs) and not (sequence.has_state or is_last)

    def _validate(self, call: Call, sequence: _SequenceState | None) -> None:
        """Raise Fault unless the call starts a sequence, or continues one that is open."""
        model, options = self._signature.model, call.options
        id = options.sequence_id
        if not id:
            message = f"model `{model}` batches sequences, but the request has no sequence_id"
            raise Fault(self._finding(codes.SEQUENCE_NOT_STARTED, message))
        if call.rows != 1:
            message = f"a request of a sequence has one row, but model `{model}` got {call.rows}"
            raise Fault(self._finding(codes.INPUT_MISMATCH, message, "send one row at a time"))
        self._controls.tensors(id, options.flags, ready=True)  # This refuses an id of a wrong type.
        if options.flags & SEQUENCE_START or (sequence and sequence.is_open):
            return
        if why := self._dropped.get(id):
            raise Fault(self._expired(id, why))
        message = f"sequence {id!r} of model `{model}` was never started, or has ended"
        raise Fault(self._finding(codes.SEQUENCE_NOT_STARTED, message))

    def _admit_to_backlog(self, sequence: _SequenceState, call: Call) -> None:
        """Count a call as waiting for a slot, or raise Fault if the budget for that is spent."""
        try:
            self._begin_slot_wait(sequence, call)
        except Fault:
            # Without this request, the sequence would give wrong answers or never end.
            if sequence.is_open and not call.options.flags & SEQUENCE_START:
                self._refusals += self._drop(sequence, _DropReason.NO_ROOM)
            raise

    def _begin_slot_wait(self, sequence: _SequenceState, call: Call) -> None:
        # An iterative sequence gives up its slot by itself, so no request is needed to free one.
        if call.account is not None and not self._is_iterative:
            call.account.begin_slot_wait()
            sequence.slot_waits.append(call.account)

    def _end_slot_waits(self, sequence: _SequenceState) -> None:
        while sequence.slot_waits:
            sequence.slot_waits.pop().end_slot_wait()

    def _finish_call(self, sequence: _SequenceState, call: Call, now_ns: int) -> None:
        sequence.running = None
        del self._sequence_of[call]
        if sequence.queue:
            end_wait(sequence.queue[0].step, "sequence_order", now_ns)
        self._advance(sequence, now_ns)

    def _advance(self, sequence: _SequenceState, now_ns: int) -> None:
        """File a sequence under what it waits for: a slot, an instance, or its client."""
        self._idle_since_ns.pop(sequence, None)
        if sequence.slot is None:
            self._fill_slots()
        elif sequence.running:
            pass
        elif sequence.queue:
            call = sequence.queue[0]
            layout = layout_of(call.input_facts, self._ragged)
            waiting = Waiting(call, 1, call.arrived_ns, layout)
            self._runnable[sequence.slot[1]][sequence] = waiting
        elif sequence.is_open:
            self._idle_since_ns[sequence] = now_ns
        else:
            self._forget(sequence)

    def _fill_slots(self) -> None:
        while self._backlog and self._free_slots:
            sequence, _ = self._backlog.popitem(last=False)
            sequence.slot = heapq.heappop(self._free_slots)
            self._end_slot_waits(sequence)
            if sequence.was_backlogged:
                self._given_slots += sequence.queue
            self._advance(sequence, 0)

    def _forget(self, sequence: _SequenceState) -> None:
        del self._sequences[sequence.id]
        self._end_slot_waits(sequence)
        self._backlog.pop(sequence, None)
        self._idle_since_ns.pop(sequence, None)
        if sequence.slot is not None:
            self._runnable[sequence.slot[1]].pop(sequence, None)
            heapq.heappush(self._free_slots, sequence.slot)
            self._fill_slots()

    def _drop(self, sequence: _SequenceState, why: _DropReason) -> Refusals:
        """End a sequence early, and return the refusals of its queued calls."""
        self._dropped[sequence.id] = why
        if len(self._dropped) > _MAX_REMEMBERED_DROPS:
            self._dropped.popitem(last=False)
        self.size -= len(sequence.queue)
        for call in (*sequence.queue, sequence.running):
            if call is not None:
                del self._sequence_of[call]
        self._forget(sequence)
        return [(call, self._expired(sequence.id, why)) for call in sequence.queue]

    def _request(self, sequence: _SequenceState, call: Call) -> Request:
        """Make what the engine gets for a call: its inputs, the controls and the state."""
        controls, options = self._controls, call.options
        if options.flags & SEQUENCE_START:
            sequence.state = controls.initial_state.copy()
        added = controls.tensors(sequence.id, options.flags, ready=True)
        outputs = call.outputs and tuple(dict.fromkeys((*call.outputs, *controls.state_inputs)))
        return Request(0, [*call.inputs, *added, *sequence.state.values()], outputs, options)

    def _filler(self, like: Call) -> Request:
        """Make a request of zeros for an empty slot, so that later sequences keep their rows."""
        tensors = [*like.inputs, *self._controls.initial_state.values()]
        inputs = [zeros(tensor.name, tensor.datatype, tensor.shape) for tensor in tensors]
        return Request(-1, inputs + self._controls.tensors(0, 0, ready=False), (), Options())

    def _expired(self, id: int | str, why: _DropReason) -> Finding:
        if_idle = ", and raise the limit if such pauses are normal"
        return self._finding(
            codes.SEQUENCE_EXPIRED,
            f"sequence {id!r} of model `{self._signature.model}` was dropped, because "
            + why.value.format(idle_us=self._idle_us),
            "start it again with sequence_start" + (if_idle if why is _DropReason.IDLE else ""),
        )

    def _finding(
        self,
        code: Code,
        message: str,
        hint: str = "give each request a sequence_id, and the first one sequence_start",
    ) -> Finding:
        return code(message, hint, model=self._signature.model, version=self._signature.version)

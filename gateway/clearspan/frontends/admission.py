"""Admission control: limits the bytes that requests and answers hold, per model and in all.

The server has one `Budget`. Each request holds a `Reservation` in it, which grows as the body
arrives and is decoded, and is released when the request ends. An answer that the client has yet to
read outlives its request, so the connection's `UnreadAnswers` counts it instead.

Admission: a request is refused when *the others* have used the budget up. So one that is larger
than the budget can still be served, and what is held stays below the budget plus one request.

Sequences: requests that wait for a sequence slot are counted apart, against the same limits.
Counted with the rest, they could keep out the very request that frees the slot.

Backpressure: a small request can have a large answer, which admission cannot foresee. So while a
model's unread answers fill the budget, its admitted requests stay in their queues.
"""

from collections.abc import Container
from typing import Protocol

from msgspec import Struct

from clearspan_engines.findings.catalogue.requests import OVERLOADED
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.structs import plain_writes

from ..calls import Resume
from ..settings import Settings

REQUEST_OVERHEAD_BYTES = 4 << 10  # This bounds the number of tiny requests.
# Each model may hold this much even when the others have used up the whole server's budget.
RESERVED_BYTES = 1 << 20
# A tensor of random numbers is about this many times as large in JSON.
_JSON_GROWTH = 6
_MODEL_FLAG = "--max-model-inflight-bytes"
_SERVER_FLAG = "--max-inflight-bytes"


class ByteCounter(Protocol):
    """One of a budget's counts. Under --frontends, it covers all of the server's processes."""

    @property
    def total(self) -> int: ...
    def add(self, model: str, size: int) -> None: ...
    def of(self, model: str) -> int: ...


class ByteCounts:
    """A count of bytes, in all and by model. The model "" stands for one that is not yet known."""

    __slots__ = ("by_model", "total")

    def __init__(self) -> None:
        self.total = 0
        self.by_model: dict[str, int] = {}

    def add(self, model: str, size: int) -> None:
        """Add bytes to a model's count, or take them away if `size` is negative."""
        self.total += size
        if held := self.by_model.pop(model, 0) + size:
            self.by_model[model] = held

    def of(self, model: str) -> int:
        return self.by_model.get(model, 0)


class Budget:
    """The whole server's byte limits, and the three counts that are held to them.

    - `in_flight` counts open requests and unread answers. It decides admission.
    - `slot_waits` counts the requests that wait for a sequence slot, which leave `in_flight`
      meanwhile.
    - `answers` counts the answers that are unread or still being encoded. It decides backpressure.
    """

    def __init__(self, settings: Settings, models: Container[str]) -> None:
        self._limits = {
            _MODEL_FLAG: settings.max_model_inflight_bytes,
            _SERVER_FLAG: settings.max_inflight_bytes,
        }
        self.lowest_limit = min(self._limits.values())  # Nothing is refused below this.
        self._models = models
        self.in_flight: ByteCounter = ByteCounts()
        self.slot_waits: ByteCounter = ByteCounts()
        self.answers: ByteCounter = ByteCounts()
        # Queues resume oldest first, or an ordered gRPC stream would have to buffer early answers.
        self.paused_queues: dict[Resume, None] = {}

    def exceeded_flag(self, counts: ByteCounter, model: str, held: int = 0, wanted: int = 0) -> str:
        """Return the flag whose limit `counts` has reached, or "" if there is room.

        `held` is what the asking request holds already, which does not count against it. `wanted`
        is the size that it would grow to.
        """
        others = counts.of(model) - held
        if others >= self._limits[_MODEL_FLAG] and model:
            return _MODEL_FLAG
        if counts.total - held >= self._limits[_SERVER_FLAG] and (
            others + wanted > RESERVED_BYTES or model not in self._models
        ):
            return _SERVER_FLAG
        return ""

    def refusal(self, model: str, flag: str, holders: str) -> Fault:
        """Make the error for an exceeded flag. `holders` begins its message."""
        whose = f"model `{model[:200]}`" if flag == _MODEL_FLAG else "all models"
        return Fault(
            OVERLOADED(
                f"{holders} {whose} already hold {self._limits[flag]} bytes, the value of {flag}",
                f"try again shortly; add instances or replicas, or raise {flag}",
                model=model if model in self._models else "",
                setting=flag,
                limit=self._limits[flag],
            )
        )

    def slot_wait_share(self, model: str) -> float:
        """Return the share of its limits that a model's waits for sequence slots use."""
        waits, limits = self.slot_waits, self._limits
        own_share = waits.of(model) / limits[_MODEL_FLAG]
        return max(own_share, waits.total / limits[_SERVER_FLAG])

    def move_to_slot_waits(self, model: str, size: int) -> None:
        """Move bytes from `in_flight` to `slot_waits`, or back if `size` is negative."""
        self.in_flight.add(model, -size)
        self.slot_waits.add(model, size)

    def is_backed_up(self, model: str) -> bool:
        """Say whether answers fill the budget, so that the model's requests must not start."""
        answers = self.answers
        return answers.total >= self.lowest_limit and bool(self.exceeded_flag(answers, model))

    def release_answer(self, model: str, size: int) -> None:
        """Stop counting an answer, and resume the queues if that makes room."""
        was_server_full = self.answers.total >= self._limits[_SERVER_FLAG]
        was_backed_up = self.is_backed_up(model)
        self.answers.add(model, -size)
        if was_server_full or (was_backed_up and not self.is_backed_up(model)):
            self.resume_queues()

    def resume_queues(self) -> None:
        """Have every queue that holds requests back look at them again, oldest first."""
        paused, self.paused_queues = self.paused_queues, {}
        for resume in paused:
            resume()


class SharedStream(Protocol):
    """A stream that carries many requests, and has flow control of its own."""

    def is_reader_behind(self) -> bool:
        """Say whether so much is unread that the stream's queued requests must wait."""

    def count_slot_wait(self, model: str, size: int) -> None:
        """Count `size` more bytes as waiting for a sequence slot, or fewer if it is negative."""


@plain_writes
class Reservation(Struct, eq=False, gc=False):
    """One request's part of the budget.

    The schedulers know it as a `calls.Account`, and the HTTP transport as a `BodyAccount`.
    """

    budget: Budget
    model: str
    size: int = 0
    stream: SharedStream | None = None
    # This counts its calls that wait for a sequence slot. An ensemble can have several.
    slot_waits: int = 0
    answer_bytes: int = 0

    def hold(self, size: int, model: str | None = None) -> None:
        """Hold at least `size` bytes, for another `model` if one is given. Raises Fault if full."""
        size += REQUEST_OVERHEAD_BYTES
        if model is None:
            model = self.model
        elif model != self.model:
            if self.size:
                size = max(size, self.size)
                self.release()
            self.model = model
        if (more := size - self.size) > 0:
            budget, counts = self.budget, self.budget.in_flight
            is_near_limit = counts.total >= budget.lowest_limit
            if is_near_limit and (flag := budget.exceeded_flag(counts, model, self.size, size)):
                raise budget.refusal(model, flag, "the open requests and unread answers of")
            self.size = size
            counts.add(model, more)

    def keep(self, size: int) -> None:
        """Add bytes that exist already, and so cannot be refused."""
        self.size += size
        self.budget.in_flight.add(self.model, size)

    def release(self) -> None:
        """Give everything back to the budget. Calling this again does no harm."""
        if self.size or self.slot_waits:
            self.release_request()
        # The garbage collector does not track this struct, so it could not break this cycle.
        self.stream = None
        if self.answer_bytes:
            size, self.answer_bytes = self.answer_bytes, 0
            self.budget.release_answer(self.model, size)

    def release_request(self) -> None:
        """Give back the bytes that count for admission, but not those of an expected answer."""
        if self.slot_waits:
            self.slot_waits = 1
            self.end_slot_wait()
        if self.size:
            self.budget.in_flight.add(self.model, -self.size)
            self.size = 0

    def must_wait(self, resume: Resume) -> bool:
        budget, stream = self.budget, self.stream
        if budget.answers.total and (
            budget.is_backed_up(self.model) or (stream is not None and stream.is_reader_behind())
        ):
            budget.paused_queues[resume] = None
            return True
        return False

    def begin_slot_wait(self) -> None:
        if not self.slot_waits:
            budget, model = self.budget, self.model
            if flag := budget.exceeded_flag(budget.slot_waits, model, wanted=self.size):
                raise budget.refusal(model, flag, "the requests that wait for a sequence slot of")
        self.count_slot_wait()

    def count_slot_wait(self) -> None:
        """Count a wait that has been allowed already."""
        if not self.slot_waits:
            self._move_to_slot_waits(1)
        self.slot_waits += 1

    def end_slot_wait(self) -> None:
        # The count is already zero if the request ended while it waited.
        if self.slot_waits:
            self.slot_waits -= 1
            if not self.slot_waits:
                self._move_to_slot_waits(-1)

    def expect_answer(self, tensor_bytes: int) -> None:
        # This estimate may be far too high, so it counts for backpressure but not for admission.
        self.answer_bytes += _JSON_GROWTH * tensor_bytes
        self.budget.answers.add(self.model, _JSON_GROWTH * tensor_bytes)

    def _move_to_slot_waits(self, sign: int) -> None:
        self.budget.move_to_slot_waits(self.model, sign * self.size)
        if self.stream is not None:
            self.stream.count_slot_wait(self.model, sign * self.size)


class UnreadAnswers:
    """Counts what a connection or a gRPC call has written, and its client has yet to read."""

    __slots__ = ("_budget", "_by_model")

    def __init__(self) -> None:
        self._budget: Budget | None = None
        self._by_model: dict[str, int] = {}

    @property
    def is_blocking_others(self) -> bool:
        """Say whether these answers are among those that keep a model's queue paused."""
        return self._budget is not None and any(map(self._budget.is_backed_up, self._by_model))

    def add(self, request: Reservation, size: int) -> None:
        """Count an answer at its whole size, since none of it is freed until all is sent."""
        budget, model = request.budget, request.model
        self._budget = budget
        self._by_model[model] = self._by_model.get(model, 0) + size
        budget.in_flight.add(model, size)
        budget.answers.add(model, size)

    def remove(self, model: str, size: int) -> None:
        """Stop counting one answer, which has been sent."""
        if self._budget is not None:
            if left := self._by_model.pop(model) - size:
                self._by_model[model] = left
            self._budget.in_flight.add(model, -size)
            self._budget.release_answer(model, size)

    def release(self) -> None:
        """Stop counting all the answers."""
        for model, size in list(self._by_model.items()):
            self.remove(model, size)

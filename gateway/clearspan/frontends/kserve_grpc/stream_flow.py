"""Decides when a gRPC stream holds too much to be read any further. It does no I/O.

A stream holds its open requests, and their answers until the client has read them. It is made to
wait, by HTTP/2's flow control, well before the server's byte budget would have to refuse it.
"""

from clearspan_engines.findings.catalogue.lifecycles import READER_TOO_SLOW
from clearspan_engines.findings.finding import Fault

from ...settings import Settings
from ..admission import Budget, ByteCounts
from .open_sequences import OpenSequences

_STOP_READING_ABOVE_BYTES = 32 << 20
# Requests that were read before reading stopped are still answered, and tiny ones can have large
# answers. So a stream holds at most this many times --max-stream-buffer-bytes, or a few messages.
_BUFFERS_PER_STREAM = 4
_FEW_MESSAGES = 8
# A full stream is read on to find the END of a sequence, but only until this share of the budget
# for slot waits is used. The rest is left for other clients.
_READ_AHEAD_SHARE = 0.75


class StreamFlow:
    """The bytes that one stream holds. Its owner keeps the public counts up to date."""

    def __init__(self, settings: Settings, budget: Budget) -> None:
        self.request_bytes = 0
        # This is the part of `request_bytes` that waits for a sequence slot.
        self.slot_waits = ByteCounts()
        self.sequences = OpenSequences()
        self.unsent_bytes = self.unsent_messages = 0
        # This is the part of `unsent_bytes` that waits for an earlier request's answer.
        self.held_bytes = 0
        self._budget = budget
        self._buffer_bytes = settings.max_stream_buffer_bytes
        self._max_bytes = budget.lowest_limit // 2
        self.max_unread_bytes = min(self._max_bytes, _STOP_READING_ABOVE_BYTES)

    def is_reader_behind(self) -> bool:
        """Say whether so much is unread that the stream's queued requests must wait too."""
        return self.unsent_bytes - self.held_bytes > self.max_unread_bytes

    def is_backed_up(self) -> bool:
        """Say whether the unsent answers alone are enough to stop the reading."""
        return self.unsent_bytes > _STOP_READING_ABOVE_BYTES

    def is_full(self) -> bool:
        """Say whether the stream's next request should be left unread for now."""
        total, waits = self.request_bytes + self.unsent_bytes - self.held_bytes, self.slot_waits
        has_room = total <= self._max_bytes and not self.is_backed_up()
        if not waits.total:
            return not has_room
        used_share = max(map(self._budget.slot_wait_share, waits.by_model))
        if has_room and used_share < 1:
            return False
        if self.is_reader_behind() or total - waits.total > self._max_bytes // 2:
            return True
        # It is full of requests that wait for slots, and the END that frees one may come next.
        if used_share < _READ_AHEAD_SHARE:
            return False
        # Further requests may be refused, so it is read on only if it would otherwise deadlock.
        all_wait = self.request_bytes == waits.total
        return not (all_wait and self.sequences.any_holds_a_slot(waits.by_model))

    def check_backlog(self, model: str, *, is_oldest: bool) -> None:
        """Raise a Fault if there is no room for another response."""
        limit, unread = self._buffer_bytes, self.unsent_bytes - self.held_bytes
        # The oldest request's answer is what lets the held ones go.
        waiting = unread if is_oldest else self.unsent_bytes
        if waiting <= _BUFFERS_PER_STREAM * limit or self.unsent_messages <= _FEW_MESSAGES:
            return
        why, remedy = "to be read from this gRPC stream", "read faster"
        if unread < self.held_bytes:
            why, remedy = "for an earlier request on this gRPC stream", "use unary calls"
        raise Fault(
            READER_TOO_SLOW(
                f"the responses that wait {why} are more than {_BUFFERS_PER_STREAM} times "
                f"--max-stream-buffer-bytes, which is {limit}",
                f"{remedy}, keep fewer requests open on one stream, or raise the limit",
                model=model,
                setting="--max-stream-buffer-bytes",
                limit=limit,
            )
        )

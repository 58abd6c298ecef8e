"""Numbers the calls of each sequence, so that captures of one can be put in order and gaps seen.

Clients reuse sequence IDs, so each START begins a sequence with a key of its own. Whether it is
sampled is decided then, once.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from random import getrandbits

from clearspan_engines.protocol.frames import SEQUENCE_END, SEQUENCE_START, Options

from .captures import SequencePlace

_MAX_OPEN = 65_536
# Ended sequences are remembered for a while, because a client repeats an END that was refused.
_MAX_ENDED = 1024


@dataclass(slots=True)
class _FollowedSequence:
    is_sampled: bool
    key: int = field(default_factory=partial(getrandbits, 63))
    calls: int = 0
    last_span_id: str = ""


class SequenceTracker:
    """Follows the sequences of all models, in bounded memory."""

    def __init__(self, max_open: int = _MAX_OPEN) -> None:
        self._max_open = max_open
        self._open: OrderedDict[int, _FollowedSequence] = OrderedDict()
        self._ended: OrderedDict[int, _FollowedSequence] = OrderedDict()
        self._has_forgotten = False

    def place(
        self, model: str, version: str, options: Options, span_id: str, *, is_sampled: bool
    ) -> tuple[SequencePlace | None, bool]:
        """Place a call that has a sequence ID, and say whether its sequence is sampled.

        `is_sampled` is the choice for a sequence that begins here. The place is None if unknown.
        """
        # A hash has a fixed size, however long a client makes its IDs.
        name = hash((model, version, options.sequence_id))
        was_open = self._open.pop(name, None)
        sequence = was_open or self._ended.pop(name, None)
        if options.flags & SEQUENCE_START:
            sequence = was_open = _FollowedSequence(is_sampled)
        elif sequence is None:
            # Nothing came before this call, as when the ID only labels a stateless model's request.
            alone = SequencePlace(getrandbits(63), 0)
            return None if self._has_forgotten else alone, is_sampled
        place = SequencePlace(sequence.key, sequence.calls, sequence.last_span_id)
        sequence.calls += 1
        sequence.last_span_id = span_id
        if was_open and not options.flags & SEQUENCE_END:
            self._open[name] = sequence
            if len(self._open) > self._max_open:
                self._open.popitem(last=False)
                self._has_forgotten = True
        else:
            self._ended[name] = sequence
            if len(self._ended) > _MAX_ENDED:
                self._ended.popitem(last=False)
        return place, sequence.is_sampled

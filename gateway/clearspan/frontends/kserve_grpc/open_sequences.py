"""The sequences that a gRPC stream has begun and not yet ended.

A stream that holds too many bytes is not read until some of its requests finish. Requests that wait
for a sequence slot cannot finish until the sequence in that slot ends, and its END may be further
down the same stream. So the stream has to know whether it still owes such an END.
"""

from collections import OrderedDict
from collections.abc import Container

from clearspan_engines.findings.catalogue.requests import SEQUENCE_EXPIRED, SEQUENCE_NOT_STARTED
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.frames import SEQUENCE_END, SEQUENCE_START, Options

from ..admission import Reservation

# The oldest are forgotten past this, because a client need not end its sequences.
_MAX_SEQUENCES = 1 << 16
_GONE = (SEQUENCE_EXPIRED.name, SEQUENCE_NOT_STARTED.name)


class OpenSequences:
    """Keeps the reservation of each open sequence's latest request, by model and sequence id."""

    def __init__(self) -> None:
        self._latest: OrderedDict[tuple[str, int | str], Reservation] = OrderedDict()

    def submitted(self, model: str, options: Options, reservation: Reservation) -> None:
        key = (model, options.sequence_id)
        if options.flags & SEQUENCE_END:
            self._latest.pop(key, None)
        else:
            self._latest[key] = reservation
            if len(self._latest) > _MAX_SEQUENCES:
                self._latest.popitem(last=False)

    def failed(self, model: str, options: Options, error: Finding) -> None:
        """Forget a sequence if the error shows that the model does not have it."""
        never_began = options.flags & SEQUENCE_START and error.status == "UNAVAILABLE"
        if never_began or error.code in _GONE:
            self._latest.pop((model, options.sequence_id), None)

    def any_holds_a_slot(self, models: Container[str]) -> bool:
        """Say whether an open sequence of these models has a slot, which its END would free."""
        latest = self._latest.values()
        return any(each.model in models and not each.slot_waits for each in latest)

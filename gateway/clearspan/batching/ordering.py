"""`preserve_ordering`: responses leave in the order of their requests, whichever ends first."""

from collections import OrderedDict
from collections.abc import Iterator

from clearspan_engines.protocol.frames import Response

from ..calls import Call


class InOrder:
    """Holds each call's responses until all the calls that were dispatched before it have ended."""

    def __init__(self) -> None:
        self._held: OrderedDict[Call, list[Response]] = OrderedDict()

    def expect(self, call: Call) -> None:
        """Give a call the next place in the order. A rescheduled call keeps its place."""
        self._held.setdefault(call, [])

    def add(self, call: Call, response: Response) -> None:
        if call in self._held:
            self._held[call].append(response)

    def release(self) -> Iterator[tuple[Call, Response]]:
        """Yield the responses whose turn has come. Deliver each before asking for the next."""
        while self._held:
            call, responses = next(iter(self._held.items()))
            if call.ended:
                del self._held[call]
            elif responses:
                yield call, responses.pop(0)
            else:
                return

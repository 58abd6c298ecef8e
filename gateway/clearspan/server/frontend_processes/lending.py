"""Lets a front-end process read a large output straight from the memory of the worker that made it.

Copying it would be half of the scheduler's work for such a request. So the scheduler sends the
descriptor of the worker's shared memory, and holds on to the block until the front end returns it.
"""

import asyncio
import mmap
import os
import weakref
from collections.abc import Callable
from itertools import count

from clearspan_engines.protocol.shared_memory import MIN_LENT_BYTES, locate, map_part
from clearspan_engines.protocol.tensors import Tensor

from .link import ProcessLink
from .messages import Loan, LoanReturned

# Each loan holds a descriptor in the front end, so outputs beyond this many are copied instead.
_MAX_LOANS = 128


class BlockLender:
    """Lends large outputs to a front end, and keeps their memory until it returns them."""

    def __init__(self, link: ProcessLink, send_descriptor: Callable[[int], None]) -> None:
        self._link = link
        self._send_descriptor = send_descriptor
        self._ids = count()
        self._lent: dict[int, memoryview] = {}
        link.handlers[LoanReturned] = lambda message: self._lent.pop(message.id)

    def outbound(self, tensors: list[Tensor]) -> tuple[list[Tensor], list[Loan]]:
        """Return the tensors as they are to be sent, and the loans that stand for their data."""
        loans: list[Loan] = []
        for index, tensor in enumerate(tensors):
            if len(tensor.data) >= MIN_LENT_BYTES and (loan := self._lend(index, tensor.data)):
                loans.append(loan)
        if loans:
            tensors = tensors.copy()
            for loan in loans:
                lent = tensors[loan.index]
                tensors[loan.index] = Tensor(lent.name, lent.datatype, lent.shape, b"")
        return self._link.outbound(tensors), loans

    def close(self) -> None:
        self._lent.clear()

    def _lend(self, index: int, data: memoryview) -> Loan | None:
        # Nothing is lent to a front end that has exited, since it would never return the memory.
        can_borrow = len(self._lent) < _MAX_LOANS and not self._link.closed.is_set()
        if not can_borrow or (place := locate(data)) is None:
            return None
        try:
            self._send_descriptor(os.dup(place.descriptor))
        except OSError:  # This process is out of descriptors.
            return None
        loan = Loan(next(self._ids), index, place.offset, len(data))
        self._lent[loan.id] = data
        return loan


class BlockBorrower:
    """Maps the lent outputs in a front-end process, and returns each after its last use."""

    def __init__(self, link: ProcessLink, receive_descriptor: Callable[[], int | None]) -> None:
        self._link = link
        self._receive_descriptor = receive_descriptor
        self._loop = asyncio.get_running_loop()

    def fill_in(self, tensors: list[Tensor], loans: list[Loan]) -> bool:
        """Give the tensors their data. Returns False if this process is out of descriptors."""
        views = [self._map(loan) for loan in loans]
        for loan, view in zip(loans, views, strict=True):
            tensors[loan.index].data = view
        return all(view is not None for view in views)

    def _map(self, loan: Loan) -> memoryview | None:
        returned = LoanReturned(loan.id)
        if (descriptor := self._receive_descriptor()) is None:
            self._link.send(returned)
            return None
        try:
            view = map_part(descriptor, loan.offset, loan.size, mmap.ACCESS_READ)
        except OSError:
            self._link.send(returned)
            return None
        finally:
            os.close(descriptor)
        # The last view may be dropped by a thread that encodes the response.
        weakref.finalize(view.obj, self._loop.call_soon_threadsafe, self._link.send, returned)
        return view

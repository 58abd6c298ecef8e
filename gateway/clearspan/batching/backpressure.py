"""What the schedulers and the byte budget tell each other about a client's request."""

from collections.abc import Callable
from typing import Protocol

Resume = Callable[[], None]


class Account(Protocol):
    """The memory that one client's request holds.

    The steps of an ensemble share their request's account. A call that a model makes (BLS) has
    none, because its caller is running already and must be able to finish.
    """

    def must_wait(self, resume: Resume) -> bool:
        """Whether unread answers forbid starting more work. If so, `resume` is called later."""

    def begin_slot_wait(self) -> None:
        """One of the request's calls waits for a sequence slot. Raises Fault if it may not."""

    def end_slot_wait(self) -> None:
        """That call has got its slot, or has left the queue."""

    def expect_answer(self, tensor_bytes: int) -> None:
        """The request has a large answer, which its front end has yet to encode."""

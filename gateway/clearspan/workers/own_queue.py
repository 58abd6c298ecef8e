"""Counts a call's wait in its model's own queue, such as vLLM's, as queue time.

A step has one wait, which ends at `begun_ns`, but such a call waits twice: for a worker, and again
inside the model. So `begun_ns` is 0 during the second wait, and afterwards it is later by exactly
that wait. Every reader of a step then counts both waits, and needs no case for the second.
"""

from msgspec import Struct

from ..tracing.records import Step
from ..tracing.waits import set_model_queue_wait


class OwnQueueWait(Struct, gc=False):
    """One call's wait inside its model. `begun_ns` and `called_ns` are those of its batch."""

    since_ns: int
    begun_ns: int
    called_ns: int
    waited_ns: int | None = None  # This is None while the call waits.

    @classmethod
    def begin(cls, step: Step, at_ns: int) -> "OwnQueueWait":
        """Show a step as queued from `at_ns` on."""
        # A model's thread can report the wait before any frame has given the batch's times.
        wait = cls(at_ns, at_ns, at_ns)
        wait.set_batch_times(step, step.begun_ns or at_ns, step.called_ns or at_ns)
        return wait

    def set_batch_times(self, step: Step, begun_ns: int, called_ns: int) -> None:
        """Take the times of the call's batch, which may arrive before or after the wait's end."""
        self.begun_ns, self.called_ns = begun_ns, called_ns
        self.since_ns = max(self.since_ns, called_ns)
        self._write(step)

    def end(self, step: Step, at_ns: int) -> None:
        """Let the step begin. An engine on another machine has another clock, so may be early."""
        self.waited_ns = max(0, at_ns - self.since_ns)
        self._write(step)

    def _write(self, step: Step) -> None:
        if self.waited_ns is None:
            step.begun_ns, step.called_ns = 0, self.called_ns
        else:
            step.begun_ns = self.begun_ns + self.waited_ns
            step.called_ns = self.called_ns + self.waited_ns
        set_model_queue_wait(step, self.since_ns, self.waited_ns)

"""How long a model's calls take. Each is counted here as it happens, before any folding."""

import numpy as np
from numpy.typing import NDArray

from ..tracing.records import Record, Step
from .histogram import PENDING_LIMIT, Histogram

Times = NDArray[np.int64]


class Timings:
    """The latency histograms of one model version."""

    __slots__ = ("execute", "first_response", "queue", "response_gap", "step")

    def __init__(self) -> None:
        self.step = Histogram()
        self.queue = Histogram()
        self.execute = Histogram()
        self.first_response = Histogram()
        self.response_gap = Histogram()

    def add_calls(self, start: Times, begun: Times, finished: Times, end: Times) -> None:
        """Count calls that have ended, whether they succeeded or not."""
        ran = begun != 0
        self.step.add(end - start)
        self.queue.add((begun - start)[ran])
        self.execute.add((finished - begun)[ran])

    def add_unserved_wait(self, step: Step) -> None:
        """Count the wait of a call that ended in a queue, as the longest waits often do."""
        self.queue.observe(step.end_ns - step.start_ns)

    def add_response(self, step: Step, at_ns: int) -> None:
        """Call this for each response of a stream, before it is added to the step."""
        if step.response_count:
            histogram, since_ns = self.response_gap, step.responses[-1].at_ns
        else:
            histogram, since_ns = self.first_response, step.start_ns
        histogram.pending.append(at_ns - since_ns)
        if len(histogram.pending) > PENDING_LIMIT:
            histogram.flush()

    def add_exemplar(self, step: Step, record: Record) -> None:
        """Link the buckets that a finished step fell into to its trace."""
        self.step.add_exemplar(step.end_ns - step.start_ns, record)
        if step.begun_ns:
            finished_ns = step.responses[-1].at_ns if step.responses else step.end_ns
            self.queue.add_exemplar(step.begun_ns - step.start_ns, record)
            self.execute.add_exemplar(max(0, finished_ns - step.begun_ns), record)
        elif step.queued:
            self.queue.add_exemplar(step.end_ns - step.start_ns, record)
        if step.response_count:
            self.first_response.add_exemplar(step.responses[0].at_ns - step.start_ns, record)
        if step.response_count > 1:
            self.response_gap.add_exemplar(step.longest_gap_ns, record)

"""What the search needs of the world: a way to measure a plan, and to check its answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from .knobs import KnobPlan


@dataclass(frozen=True)
class ModelActivity:
    """What one model did during a measurement. Shares run from 0 to 1."""

    # This is its part of the pipeline's time: its queue and its work, but not that of its callees.
    time_share: float = 0.0
    queue_share: float = 0.0  # Its queue accounts for this part of the clients' wait.
    busy_share: float = 0.0  # Its instances were executing for this part of their time.
    callee_share: float = 0.0  # This part of that time went on waiting for calls to other models.
    cpu_share: float = 0.0  # This part of that time went on computing.
    queue_ns: float = 0.0  # The mean call waited this long.
    execution_ns: float = 0.0  # The mean batch took this long.
    batch_rows: float = 1.0
    call_rows: float = 1.0
    calls_per_request: float = 1.0


@dataclass(frozen=True)
class Measurement:
    """One plan under load. `rate` counts the requests that succeeded, per second."""

    rate: float
    p50_ns: float = 0.0
    p99_ns: float = 0.0
    error_share: float = 0.0
    error: str = ""  # This is the message of the first failed request.
    memory_bytes: int = 0
    models: Mapping[str, ModelActivity] = field(default_factory=dict)


class PlanRefusedError(Exception):
    """A plan cannot be served. The message says why."""


class OutOfTimeError(Exception):
    """The budget ended in the middle of a load or a measurement."""


class Rig(Protocol):
    """Serves plans. Each method may raise PlanRefusedError or OutOfTimeError."""

    def now(self) -> float:
        """Return the time in seconds, on the clock of the deadlines."""

    def measure(self, plan: KnobPlan, concurrency: int) -> Measurement:
        """Serve a plan, and keep so many requests open for a moment."""

    def check_answers(self, plan: KnobPlan, concurrency: int) -> str:
        """Say how a plan's answers under load differ from the original's, or "" if they do not."""

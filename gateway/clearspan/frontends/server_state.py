"""Where the server is in its life, which health checks report."""

from dataclasses import dataclass, field
from time import monotonic

_START_TOGETHER_SECS = 10


@dataclass
class ServerState:
    """The server's ports and phase. `server/lifecycle.py` writes it, and front ends read it."""

    # These are the ports as they were bound, by protocol.
    ports: dict[str, int] = field(default_factory=dict)
    has_started: bool = False
    is_draining: bool = False
    _made_at: float = field(default_factory=monotonic)

    def is_starting(self) -> bool:
        """Say whether the first loads are under way, during which no model is reported ready.

        Triton answers only once every load is over, so scripts take one ready model to mean that
        all are settled. A slow or stuck load hides the other models only for a short while.
        """
        return not self.has_started and monotonic() - self._made_at < _START_TOGETHER_SECS

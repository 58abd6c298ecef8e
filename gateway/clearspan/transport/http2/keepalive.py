"""When to ping a client, and when to let it go: Triton's --grpc-keepalive and related flags."""

import math
import random
from dataclasses import dataclass
from typing import Literal

KeepaliveAction = Literal["ping", "retire", "grace_over", "unanswered"]
_IDLE_PING_INTERVAL_SECS = 7200  # gRPC allows a client with no calls one ping in this time.
_AGE_JITTER = 0.1  # Connections that were opened together should not all close together.


@dataclass(frozen=True)
class KeepalivePolicy:
    """The rules for pings and for a connection's age. A count of 0 means no limit."""

    ping_after_secs: float = 7200
    ping_timeout_secs: float = 20
    permit_without_calls: bool = False
    max_pings_without_data: int = 2
    min_client_ping_interval_secs: float = 300
    max_ping_strikes: int = 0
    max_age_secs: float = math.inf
    max_age_grace_secs: float = math.inf


class Keepalive:
    """Applies the policy to one connection. It has no clock, and sends nothing itself.

    `writes` counts what the server has sent on streams. Whenever it grows, both sides' pings are
    counted from zero again.
    """

    def __init__(self, policy: KeepalivePolicy, now: float) -> None:
        self._policy = policy
        jitter = random.uniform(1 - _AGE_JITTER, 1 + _AGE_JITTER)
        self._retire_at = now + policy.max_age_secs * jitter
        self._drop_at = math.inf
        self._pinged_at: float | None = None
        self._client_pinged_at = -math.inf
        self._writes = self._pings_sent = self._strikes = 0

    def next_action(
        self, now: float, heard_at: float, writes: int, has_calls: bool
    ) -> KeepaliveAction | None:
        """Say what the connection must do now, given when it last heard from the client."""
        policy = self._policy
        self._note_writes(writes)
        if now >= self._retire_at:
            self._retire_at, self._drop_at = math.inf, now + policy.max_age_grace_secs
            return "retire"
        if now >= self._drop_at:
            return "grace_over"
        if self._pinged_at is not None and heard_at < self._pinged_at:
            return "unanswered" if now - self._pinged_at > policy.ping_timeout_secs else None
        if (
            now - heard_at < policy.ping_after_secs
            or not (has_calls or policy.permit_without_calls)
            or 0 < policy.max_pings_without_data <= self._pings_sent
        ):
            return None
        self._pinged_at = now
        self._pings_sent += 1
        return "ping"

    def allows_ping(self, now: float, writes: int, has_calls: bool) -> bool:
        """Count a ping from the client. Returns False once too many have come too soon."""
        policy = self._policy
        self._note_writes(writes)
        is_permitted = has_calls or policy.permit_without_calls
        interval = (
            policy.min_client_ping_interval_secs if is_permitted else _IDLE_PING_INTERVAL_SECS
        )
        self._strikes += now - self._client_pinged_at < interval
        self._client_pinged_at = now
        return not 0 < policy.max_ping_strikes < self._strikes

    def _note_writes(self, writes: int) -> None:
        if writes != self._writes:
            self._writes, self._pings_sent, self._strikes = writes, 0, 0
            self._client_pinged_at = -math.inf

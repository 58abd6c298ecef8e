"""When to ping a client, and when to let it go: Triton's --grpc-keepalive and related flags."""

import math
import random
from typing import Literal

from ...settings import Settings
from .frames import PeerError, Reason

Action = Literal["ping", "retire", "grace_over", "unanswered"]
# gRPC's defaults.
_TIME_MS, _TIMEOUT_MS, _MIN_INTERVAL_MS = 7_200_000, 20_000, 300_000
_PINGS_WITHOUT_DATA = _STRIKES = 2
_AGE_JITTER = 0.1  # so that connections that came together do not leave together


def _secs(given_ms: int | None, default_ms: float) -> float:
    return (default_ms if given_ms is None else given_ms) / 1000


class Keepalive:
    """`writes` counts what the server has sent on streams. When it grows, pings are forgiven."""

    def __init__(self, settings: Settings, now: float) -> None:
        self._settings = settings
        age_secs = _secs(settings.grpc_max_connection_age or None, math.inf)
        self._retire_at = now + age_secs * random.uniform(1 - _AGE_JITTER, 1 + _AGE_JITTER)
        self._drop_at = math.inf
        self._pinged_at: float | None = None
        self._their_ping_at = -math.inf
        self._writes = self._our_pings = self._strikes = 0

    def next_action(
        self, now: float, heard_at: float, writes: int, has_calls: bool
    ) -> Action | None:
        settings = self._settings
        self._forgive(writes)
        if now >= self._retire_at:
            self._retire_at = math.inf
            self._drop_at = now + _secs(settings.grpc_max_connection_age_grace or None, math.inf)
            return "retire"
        if now >= self._drop_at:
            return "grace_over"
        if self._pinged_at is not None and heard_at < self._pinged_at:
            is_dead = now - self._pinged_at > _secs(settings.grpc_keepalive_timeout, _TIMEOUT_MS)
            return "unanswered" if is_dead else None
        most = settings.grpc_http2_max_pings_without_data
        if (
            now - heard_at < _secs(settings.grpc_keepalive_time, _TIME_MS)
            or not (has_calls or settings.grpc_keepalive_permit_without_calls)
            or 0 < (_PINGS_WITHOUT_DATA if most is None else most) <= self._our_pings
        ):
            return None
        self._pinged_at = now
        self._our_pings += 1
        return "ping"

    def pinged(self, now: float, writes: int, has_calls: bool) -> None:
        """Raises PeerError. Unless one of its two flags is given, a client may ping at will."""
        settings = self._settings
        interval_ms = settings.grpc_http2_min_recv_ping_interval_without_data
        most = settings.grpc_http2_max_ping_strikes
        if interval_ms is None and most is None:
            return
        self._forgive(writes)
        is_permitted = has_calls or settings.grpc_keepalive_permit_without_calls
        least_secs = _secs(interval_ms, _MIN_INTERVAL_MS) if is_permitted else _TIME_MS / 1000
        self._strikes += now - self._their_ping_at < least_secs
        self._their_ping_at = now
        if 0 < (_STRIKES if most is None else most) < self._strikes:
            raise PeerError("too_many_pings", Reason.ENHANCE_YOUR_CALM)  # clients know these words

    def _forgive(self, writes: int) -> None:
        if writes != self._writes:
            self._writes, self._our_pings, self._strikes = writes, 0, 0
            self._their_ping_at = -math.inf

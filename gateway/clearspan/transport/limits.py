"""The limits that a port puts on its connections."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ConnectionLimits:
    """The values of the flags with the same names."""

    max_connections: int
    half_sent_secs: float
    max_header_bytes: int
    max_request_bytes: int

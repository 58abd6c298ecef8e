"""The limits that a port puts on its connections."""

from dataclasses import dataclass

# RFC 9113 counts this much for each header, beside its name and value. HTTP/1.1 heads are measured
# in the same way, so that the limit on their size also bounds the number of headers.
HEADER_OVERHEAD_BYTES = 32


@dataclass(frozen=True)
class ConnectionLimits:
    """The values of the flags with the same names."""

    max_connections: int
    half_sent_secs: float
    max_header_bytes: int
    max_request_bytes: int

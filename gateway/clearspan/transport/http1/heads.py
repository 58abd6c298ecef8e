"""The head of an HTTP/1.1 request: its first line and its headers."""

from msgspec import Struct

# The names are in lower case, and the values of a repeated header are joined with commas.
Headers = dict[bytes, bytes]


class RequestHead(Struct, frozen=True, eq=False, gc=False):
    """A parsed head. Its headers must not be changed, because requests may share it."""

    method: bytes
    # This is the path and query, even if the client sent a whole URL.
    target: bytes
    headers: Headers
    keeps_alive: bool
    is_http_1_0: bool
    # The head cache sets these two. A shared head comes again, so it is worth using as a key.
    body_bytes: int = 0
    is_shared: bool = False

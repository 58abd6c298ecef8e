"""The rules of RFC 9112 about a request's head that httptools leaves to its caller.

A proxy and this server must agree on where a request goes and where it ends. Whatever the two
could read differently is refused.
"""

import re

from clearspan_engines.findings.catalogue.requests import FEATURE_UNAVAILABLE
from clearspan_engines.findings.finding import Fault

from ..refusals import malformed
from .heads import Headers

# A host and an optional port (RFC 3986), which leaves out spaces, slashes and user names.
_AUTHORITY = re.compile(rb"(?:\[[\w.:%~-]+\]|[\w.~%!$&'()*+,;=-]*)(?::[0-9]*)?")
_ABSOLUTE_TARGET = re.compile(rb"https?://([^/?:][^/?]*)/?(.*)", re.IGNORECASE)
_NOT_HTTP_HINT = (
    "send HTTP/1.1; if this followed another request, check that request's Content-Length"
)


def not_http(problem: str, hint: str = _NOT_HTTP_HINT) -> Fault:
    return malformed(f"the request is not valid HTTP: {problem}", hint)


def validate_head(method: bytes, version: str, headers: Headers) -> None:
    """Raise a Fault if the request must be refused, and its connection closed."""
    if version not in ("1.1", "1.0"):
        raise not_http(f"its version is {version}", "use HTTP/1.1")
    if method == b"CONNECT":
        hint = "take this server out of the client's proxy settings, such as `https_proxy`"
        raise not_http("it asks for a tunnel, and this server is not a proxy", hint)
    _validate_host(headers.get(b"host"), version)
    if (codings := headers.get(b"transfer-encoding")) is not None:
        _validate_transfer_codings(codings, version)


def split_target(method: bytes, target: bytes) -> tuple[bytes | None, bytes]:
    """Return the authority, if the target is a whole URL, and the path with its query."""
    if target.find(b"#") < 0:
        if target.startswith(b"/") or (target == b"*" and method == b"OPTIONS"):
            return None, target
        if (url := _ABSOLUTE_TARGET.fullmatch(target)) and _AUTHORITY.fullmatch(url[1]):
            return url[1], b"/" + url[2]
    raise malformed(
        "the request's target is neither a path nor an http URL",
        "send a path such as /v2/models/NAME/infer, with no user name or #fragment",
    )


def _validate_host(host: bytes | None, version: str) -> None:
    if host is None:
        if version == "1.0":
            return
        problem = "has no Host header, which HTTP/1.1 requires"
    elif _AUTHORITY.fullmatch(host):
        return
    elif b", " in host:  # The parser joins the values of a repeated header in this way.
        problem = "has more than one Host"
    else:
        problem = "has a Host header that is not a host's name or address"
    raise malformed(f"the request {problem}", "send one `Host: NAME` or `Host: NAME:PORT`")


def _validate_transfer_codings(value: bytes, version: str) -> None:
    if version == "1.0":
        message = "the request has a Transfer-Encoding, which HTTP/1.0 does not allow"
        raise malformed(message, "send a Content-Length, or use HTTP/1.1")
    codings = [coding.strip() for coding in value.lower().split(b",") if coding.strip()]
    hint = "use only `Transfer-Encoding: chunked`; compression belongs in Content-Encoding"
    if codings[-1:] != [b"chunked"]:
        message = "the request's Transfer-Encoding does not end in `chunked`, so it has no length"
        raise malformed(message, hint)
    if len(codings) > 1:
        name = codings[0][:40].decode(errors="replace")
        raise Fault(FEATURE_UNAVAILABLE(f"the transfer coding `{name}` is not supported", hint))

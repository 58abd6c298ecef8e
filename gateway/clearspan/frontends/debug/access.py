"""Who may read the debug API, and who may also see its logs, tracebacks and tensors."""

import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, Request

from clearspan_engines.findings.catalogue.requests import TOKEN_REQUIRED
from clearspan_engines.findings.finding import Fault

from ..access import is_loopback

_FORWARDING_HEADERS = (
    "forwarded",
    "via",
    "x-real-ip",
    "x-envoy-",
    "x-forwarded-",
    "cf-connecting-",
)


@dataclass(frozen=True)
class DebugAccess:
    """What the debug API's routes need to know to let a caller in."""

    token: str
    server_has_keys: bool


def guarded_router(access: DebugAccess) -> APIRouter:
    """Make a router that needs the debug token. A server with no API key trusts local callers."""

    async def admit(request: Request) -> None:
        if has_token(access, request):
            return
        # A stock nginx on this machine looks exactly like a local caller, so a server that has a
        # key cannot trust one.
        if not access.server_has_keys and _is_direct_and_local(request):
            return
        _, token = _authorization(request)
        raise Fault(
            TOKEN_REQUIRED(
                "the debug token is wrong" if token else "the debug API needs its token",
                "send `Authorization: Bearer TOKEN`; "
                "the CLI takes --token or CLEARSPAN_DEBUG_TOKEN",
            )
        )

    return APIRouter(prefix="/debug", dependencies=[Depends(admit)])


def has_token(access: DebugAccess, request: Request) -> bool:
    scheme, token = _authorization(request)
    return scheme == "bearer" and secrets.compare_digest(token, access.token.encode())


def _authorization(request: Request) -> tuple[str, bytes]:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return scheme.lower(), token.strip().encode("latin-1")


def _is_direct_and_local(request: Request) -> bool:
    # A proxy on this machine makes every caller local, and a web page can point its own name at
    # 127.0.0.1. Most proxies add a forwarding header, and the page leaves its name in Host.
    if any(name.startswith(_FORWARDING_HEADERS) for name in request.headers):
        return False
    try:
        host = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return False
    peer = request.client.host if request.client else ""
    return is_loopback(peer) and is_loopback(host)

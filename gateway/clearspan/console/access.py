"""Who may open the console: a browser that reached it by a known name, and has the debug token."""

import hmac
import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from fastapi import Request, Response

_COOKIE_SECS = 30 * 24 * 3600


class ConsoleAccess:
    """Checks each request's Host and token."""

    def __init__(self, token: str, hosts: Iterable[str]) -> None:
        self.token = token
        self._hosts = {"localhost", *(host.lower().rstrip(".") for host in hosts)}
        # A browser sends a cookie to every port of its host. So the cookie is not the token, which
        # also opens captured tensors, and each token gives the cookie a different name.
        self._cookie_name = f"clearspan-{self._derived('name')[:8]}"
        self._cookie_value = self._derived("console")

    def knows_host(self, header: str) -> bool:
        """Say whether a Host header is allowed. This check prevents DNS rebinding."""
        try:
            host = (urlsplit(f"//{header}").hostname or "").rstrip(".")
        except ValueError:
            return False
        return host in self._hosts or _is_address(host)

    def is_signed_in(self, request: Request) -> bool:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        return (
            self.link_has_token(request)
            or _same(request.cookies.get(self._cookie_name, ""), self._cookie_value)
            or (scheme.lower() == "bearer" and _same(bearer, self.token))
        )

    def link_has_token(self, request: Request) -> bool:
        # A token in base64 may hold a +, which a pasted link turns into a space.
        given = request.query_params.get("token", "")
        return _same(given, self.token) or _same(given.replace(" ", "+"), self.token)

    def leave_cookie(self, request: Request, response: Response) -> None:
        # Lax lets a link in a chat open a page. That is safe, since no page changes anything.
        response.set_cookie(
            self._cookie_name,
            self._cookie_value,
            max_age=_COOKIE_SECS,
            httponly=True,
            samesite="lax",
            secure=request.headers.get("x-forwarded-proto") == "https",
        )

    def _derived(self, purpose: str) -> str:
        return hmac.new(self.token.encode(errors="replace"), purpose.encode(), "sha256").hexdigest()


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(
        *(text.strip().encode(errors="replace") for text in (given, expected))
    )


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True

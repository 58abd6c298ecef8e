"""Gets the debug API's documents from a running server."""

import http.client
import ipaddress
import json
import os
import shlex
import socket
import ssl
from contextlib import closing, suppress
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from ..storage.debug_token import read_token
from ..tracing.schema import Document
from .base import DEFAULT_URL, UNREACHABLE, Reader, ReadError, refusal

_CONNECT_SECS = 5
_ANSWER_SECS = 30


class ServerReader(Reader):
    """Reads from a running server over HTTP.

    It follows no redirect and uses no proxy, so the token goes only to the address given.
    """

    is_live = True

    def __init__(
        self, url: str | None, token: str | None, tls: ssl.SSLContext | None = None
    ) -> None:
        """`tls` says which certificates to trust, in place of the system's authorities."""
        self._tls = tls
        given = url or os.environ.get("CLEARSPAN_URL") or DEFAULT_URL
        self.url = (given if "://" in given else f"http://{given}").rstrip("/")
        self._token = (token or os.environ.get("CLEARSPAN_DEBUG_TOKEN", "")).strip()
        if not (self._token.isascii() and self._token.isprintable()):
            raise ReadError("The debug token holds characters that a header cannot carry.")
        try:
            self._parts = urlsplit(self.url)
            self._connection().close()
            self.place = self._parts.netloc.rpartition("@")[2]
        except (ValueError, http.client.InvalidURL):
            raise ReadError(f"`{given}` is not an address like {DEFAULT_URL}.") from None
        if url and self.url != DEFAULT_URL:
            # These flags are shown on pages that others see, so a password in the URL is left out.
            self.flags = f" --url {shlex.quote(url.replace(self._parts.netloc, self.place, 1))}"

    def get(self, path: str, **query: Any) -> Document:
        try:
            document = json.loads(self.get_bytes(path, **query))
        except ValueError:
            document = None
        if not isinstance(document, dict) or "schema" not in document:
            raise self._not_clearspan("an answer of another kind")
        return document

    def get_bytes(self, path: str, **query: Any) -> bytes:
        given = {key: value for key, value in query.items() if value not in (None, "")}
        target = quote(f"{self._parts.path}/debug/{path}", errors="replace")
        target += f"?{urlencode(given, errors='replace')}" if given else ""
        try:
            with closing(self._connection()) as connection:
                connection.connect()
                connection.sock.settimeout(_ANSWER_SECS)
                # The token that is stored on this machine is never sent to another.
                token = self._token or (read_token() if _is_local(connection.sock) else "")
                headers = {"Authorization": f"Bearer {token}"} if token else {}
                connection.request("GET", target, headers=headers)
                response = connection.getresponse()
                body = response.read()
        except (OSError, UnicodeError) as error:
            raise self._unreachable(error) from None
        except http.client.HTTPException:
            raise self._not_clearspan("something other than HTTP") from None
        if response.status != http.client.OK:
            raise self._refusal(response.status, body)
        return body

    def _connection(self) -> http.client.HTTPConnection:
        scheme, host, port = self._parts.scheme, self._parts.hostname, self._parts.port
        if scheme == "https" and host:
            return http.client.HTTPSConnection(
                host, port or 443, timeout=_CONNECT_SECS, context=self._tls
            )
        if scheme == "http" and host:
            return http.client.HTTPConnection(host, port or 80, timeout=_CONNECT_SECS)
        raise ValueError(self.url)

    def _unreachable(self, error: Exception) -> ReadError:
        reason = getattr(error, "strerror", None) or str(error)
        return ReadError(
            f"No server answers at {self.url} ({reason}). Give its HTTP address with --url. "
            "Commands that read traces also take a stopped server's --state-dir.",
            UNREACHABLE,
        )

    def _not_clearspan(self, what: str) -> ReadError:
        return ReadError(
            f"{self.url} does not answer as clearspan's debug API does: it sent {what}. "
            "Give clearspan's HTTP port with --url."
        )

    def _refusal(self, status: int, body: bytes) -> ReadError:
        with suppress(ValueError, LookupError, TypeError):
            document = json.loads(body)
            if document["code"] == "wrong_protocol":  # Its own hint is for the server's clients.
                return refusal(document["error"], "correct the address in --url", document["code"])
            # An older server's metrics port answers with `unknown_route`.
            if document["code"] != "unknown_route":
                return refusal(document["error"], document["hint"], document["code"])
        return self._not_clearspan(f"HTTP status {status}")


def _is_local(connected: socket.socket) -> bool:
    peer = connected.getpeername()[0]
    return peer == connected.getsockname()[0] or ipaddress.ip_address(peer).is_loopback

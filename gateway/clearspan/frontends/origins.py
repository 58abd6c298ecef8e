"""Reads from a request's headers who sent it, and what is to travel on with it.

The client's name comes from the first of these that gives one:

1. The gateway that relayed the call, so that a request has one client on every server.
2. The header that --client-header names.
3. The name of the API key, in the key file.
4. The baggage key that --client-baggage-key names.
5. The `user` of an OpenAI request, with --client-openai-user. That front end reads it.

A name is for attribution only. Nothing grants access or priority by it, since all but the third
are whatever the sender chose to write.
"""

from collections.abc import Iterable, Mapping
from urllib.parse import unquote_to_bytes

from msgspec import Struct

from ..settings import SettingError, Settings
from ..text import printable
from ..tracing import relay
from ..tracing.propagation import baggage_value, read_baggage, read_tracestate
from ..tracing.records import Record
from .access import Access

MAX_NAME_CHARS = 128
_MAX_ID_CHARS = 256
_CALLER, _RELAYED_CLIENT = relay.CALLER.encode(), relay.CLIENT.encode()
_PUNCTUATION = "\"'`()[]<>,.:;"


class RequestOrigin(Struct, frozen=True, gc=False):
    """What a request's headers say of its origin. Requests with equal headers may share one."""

    client: str
    caller: str
    header_id: str
    tracestate: str
    baggage: str

    def write_to(self, record: Record) -> None:
        """Fill in a new record. Baggage is left out, because it may hold personal data."""
        record.client, record.caller = self.client, self.caller
        record.request_id = record.header_id = self.header_id
        if record.parent_id:  # A `tracestate` belongs to the trace of its `traceparent`.
            record.tracestate = self.tracestate


class OriginReader:
    """Makes the `RequestOrigin` of an HTTP request or a gRPC call."""

    def __init__(self, settings: Settings, access: Access, other_secrets: Iterable[str]) -> None:
        """Raises SettingError if --client-header names a header that carries a secret."""
        header = settings.client_header.lower()
        if header in access.secret_headers:
            raise SettingError(
                f"--client-header {settings.client_header}: that header opens a restricted API, "
                "so its value must not be recorded; choose another"
            )
        self._access = access
        self._header = header.encode()
        self._baggage_key = settings.client_baggage_key.encode()
        self._trusts_gateways = settings.trust_gateways
        self._secrets = frozenset((*access.secrets, *other_secrets))
        key_header = b"authorization" if access.has_named_keys else b""
        known = (b"x-request-id", b"tracestate", b"baggage", _CALLER, self._header, key_header)
        self._relevant_headers = frozenset(filter(None, known))

    def read(self, headers: Mapping[bytes, bytes], *, is_grpc: bool) -> RequestOrigin | None:
        """Return None if no header says anything, which spares most requests any further work."""
        if self._relevant_headers.isdisjoint(headers):
            return None
        caller = client = ""
        if is_grpc and self._trusts_gateways and _CALLER in headers:
            caller = self._decoded_name(unquote_to_bytes(headers[_CALLER]))
            client = self._decoded_name(unquote_to_bytes(headers.get(_RELAYED_CLIENT, b"")))
        tracestate, baggage = headers.get(b"tracestate"), headers.get(b"baggage")
        return RequestOrigin(
            client or self._client(headers),
            caller,
            headers.get(b"x-request-id", b"").decode(errors="replace")[:_MAX_ID_CHARS].strip(),
            read_tracestate(tracestate) if tracestate else "",
            read_baggage(baggage) if baggage else "",
        )

    def name(self, text: str) -> str:
        """Make a short, printable name of any text, or return "" if it quotes a known secret."""
        # The words are checked before the text is cut, or the start of a long key would be kept.
        for word in text.split(maxsplit=MAX_NAME_CHARS):
            if word in self._secrets or word.strip(_PUNCTUATION) in self._secrets:
                return ""
        return printable(text.strip()[:MAX_NAME_CHARS])[:MAX_NAME_CHARS].rstrip()

    def _client(self, headers: Mapping[bytes, bytes]) -> str:
        name = self._decoded_name(headers.get(self._header, b""))
        if not name and self._access.has_named_keys:
            name = self.name(self._access.key_name(headers.get(b"authorization", b"")))
        if not name and self._baggage_key:
            name = self._decoded_name(
                baggage_value(headers.get(b"baggage", b""), self._baggage_key)
            )
        return name

    def _decoded_name(self, data: bytes) -> str:
        # Escapes keep two names apart that differ only in bytes which are not UTF-8.
        return self.name(data.decode(errors="backslashreplace")) if data else ""

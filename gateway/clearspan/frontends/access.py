"""Who may call what: API keys, restricted APIs, and what is left open without them."""

import ipaddress
import re
from collections.abc import Iterator, Mapping
from hmac import compare_digest

from clearspan_engines.findings.catalogue.requests import (
    API_KEY_REQUIRED,
    API_RESTRICTED,
    OPEN_TO_NETWORK,
)
from clearspan_engines.findings.finding import Fault, Finding

from ..parse_values import Restriction, key
from ..settings import SettingError, Settings
from .certificates import load_tls

# A `#` inside a word starts no comment, because generated keys may contain one.
_COMMENT = re.compile(r"(?:^|\s)#+(.*)")
_GRPC_PREFIX = "triton-grpc-protocol-"
_RESTRICTING_FLAGS = {"http": "--http-restricted-api", "grpc": "--grpc-restricted-protocol"}


class Access:
    """Checks a request's credentials against the API keys and the restricted APIs.

    Each check returns the refusal, or None. No refusal quotes what the client sent.
    """

    def __init__(self, settings: Settings, keys: dict[str, str] | None = None) -> None:
        """Read the TLS files, and the keys unless they are given. Raises SettingError."""
        names = self.names_by_key = _read_keys(settings) if keys is None else keys
        self._keys = [text.encode() for text in names]
        self._named_keys = [(text.encode(), name) for text, name in names.items() if name]
        self._http = _by_api(settings.http_restricted_api)
        self._grpc = _by_api(settings.grpc_restricted_protocol)
        self.has_keys = bool(self._keys)
        self.has_named_keys = bool(self._named_keys)
        groups = (*self._http.values(), *self._grpc.values())
        self.secrets = {*names, *(group.value for group in groups)}
        self.is_guarded = bool(self._keys or self._http or self._grpc)
        self.http_tls, self.grpc_tls = load_tls(settings, "http"), load_tls(settings, "grpc")
        # These are never forwarded to a model, which might log them.
        self.secret_headers = {
            *(["authorization"] if self._keys else []),
            *(group.header for group in self._http.values()),
            *(_GRPC_PREFIX + group.header for group in self._grpc.values()),
        }

    def check_key(self, authorization: bytes) -> Fault | None:
        """Check the value of an Authorization header, if the server has keys."""
        if not self._keys:
            return None
        scheme, _, given = authorization.strip().partition(b" ")
        matches = sum(compare_digest(given.strip(), known) for known in self._keys)
        if matches and scheme.lower() == b"bearer":
            return None
        return Fault(
            API_KEY_REQUIRED(
                "the API key is wrong" if matches == 0 and given else "the server needs an API key",
                "send `Authorization: Bearer KEY`, as an HTTP header or as gRPC metadata",
            )
        )

    def key_name(self, authorization: bytes) -> str:
        """Return the name that the key file gives to the key in this header, if it gives one."""
        given = authorization.strip().partition(b" ")[2].strip()
        # Every key is compared, so that the time taken does not tell which one matched.
        return "".join([name for known, name in self._named_keys if compare_digest(given, known)])

    def check_http(self, api: str, headers: Mapping[bytes, bytes]) -> Fault | None:
        """Check an API's restriction. The listener has checked the key already."""
        group = self._http.get(api)
        if group is None or _matches(headers.get(group.header.encode(), b""), group):
            return None
        return _restricted("API", api, group.header)

    def check_grpc(
        self, api: str, metadata: Mapping[bytes, bytes], *, needs_key: bool = True
    ) -> Fault | None:
        """Check a gRPC call's key, and then its API's restriction."""
        if not self.is_guarded:
            return None
        if needs_key and (refusal := self.check_key(metadata.get(b"authorization", b""))):
            return refusal
        group = self._grpc.get(api)
        if group is None:
            return None
        header = _GRPC_PREFIX + group.header
        is_allowed = _matches(metadata.get(header.encode(), b""), group)
        return None if is_allowed else _restricted("protocol", api, header)


def _read_keys(settings: Settings) -> dict[str, str]:
    keys = {settings.api_key: ""} if settings.api_key else {}
    if (path := settings.api_key_file) is None:
        return keys
    try:
        return keys | parse_key_file(path.read_text("utf-8-sig"))
    except OSError as error:
        raise SettingError(f"--api-key-file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingError(f"--api-key-file {path}: it is not UTF-8; save it as that") from None
    except ValueError as error:
        raise SettingError(f"--api-key-file {path}: {error}") from None


def parse_key_file(text: str) -> dict[str, str]:
    """Map each key to its name, which is the comment on its line, or "" if there is none.

    A key that is listed twice keeps its first name. Raises ValueError, which never quotes a line.
    """
    keys: dict[str, str] = {}
    # `splitlines` would also end a comment at a form feed, and make a key of the rest of it.
    for number, line in enumerate(text.split("\n"), 1):
        # Files that were joined with `cat` each bring their own byte order mark.
        entry, *comment = (part.strip() for part in _COMMENT.split(line.removeprefix("\ufeff")))
        if entry.startswith(("//", ";")):
            raise ValueError(f"line {number} looks like a comment, but only `#` starts one")
        if entry:
            try:
                keys[key(entry)] = keys.get(entry) or "".join(comment)
            except ValueError as error:
                raise ValueError(f"on line {number}, {error}") from None
    if not keys:
        raise ValueError("it holds no key")
    return keys


def _by_api(groups: tuple[Restriction, ...]) -> dict[str, Restriction]:
    return {api: group for group in groups for api in group.apis}


def _matches(given: bytes, group: Restriction) -> bool:
    return compare_digest(given.strip(), group.value.encode())


def _restricted(noun: str, api: str, header: str) -> Fault:
    # Triton's clients look for "is restricted".
    message = f"the {noun} `{api}` is restricted, and needs its value in the header `{header}`"
    return Fault(API_RESTRICTED(message, "ask the server's operator for it", where=api))


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def exposure_warnings(settings: Settings) -> Iterator[Finding]:
    """Warn of each dangerous API that another machine can reach with no credential."""
    if settings.api_key or settings.api_key_file:
        return
    restricted = {
        "http": _by_api(settings.http_restricted_api),
        "grpc": _by_api(settings.grpc_restricted_protocol),
    }
    reachable = [
        port
        for port in restricted
        if getattr(settings, f"allow_{port}")
        and not getattr(settings, f"{port}_use_ssl_mutual")
        and not is_loopback(getattr(settings, f"{port}_address"))
    ]
    for api, is_on, danger, switch in (
        (
            "model-repository",
            settings.model_control_mode == "explicit",
            "upload and run a model",
            "--model-control-mode none",
        ),
        (
            "shared-memory",
            settings.allow_client_shm,
            "read and write this user's shared memory",
            "--allow-client-shm=false",
        ),
    ):
        if is_on and (ports := [port for port in reachable if api not in restricted[port]]):
            flags = " and ".join(_RESTRICTING_FLAGS[port] for port in ports)
            yield OPEN_TO_NETWORK(
                f"anyone who can reach the {' or '.join(ports)} port can {danger}",
                f"set --api-key, restrict `{api}` with {flags}, bind to 127.0.0.1, or use {switch}",
                where=api,
            )

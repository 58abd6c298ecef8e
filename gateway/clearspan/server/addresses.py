"""Opens the console's port, and builds the URLs by which this machine reaches its own ports."""

import socket
from urllib.parse import urlencode

_LOOPBACK_FOR_ANY = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def open_port(address: str, port: int) -> socket.socket:
    """Listen on a port, so that a link works as soon as it is printed. Raises OSError."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family)


def why_not_opened(error: OSError) -> str:
    """Return the system's reason, without the address that `socket.create_server` appends."""
    return (error.strerror or str(error)).partition(" (while attempting")[0]


def local_url(address: str, port: int, scheme: str = "http") -> str:
    """Return the URL, for a client on this machine, of a port that is bound to `address`."""
    host = address.strip("[]")
    host = _LOOPBACK_FOR_ANY.get(host, host)
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def console_link(address: str, port: int, token: str = "") -> str:
    """Return the URL of the console's overview. With `token`, it also signs the browser in."""
    query = f"?{urlencode({'token': token})}" if token else ""
    return f"{local_url(address, port)}/{query}"

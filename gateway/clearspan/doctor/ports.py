"""Checks that the server's ports can be bound. Nothing listens on them, or connects to them."""

import errno
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress

import psutil

from .results import CheckResult


def check_ports(address: str, ports: Mapping[str, int]) -> Iterator[CheckResult]:
    """Check each port. The keys are the names in the flags, such as `http` for --http-port."""
    services_by_port: dict[int, str] = {}
    for service, port in ports.items():
        name, choose = f"{service} port", f"choose another with --{service}-port"
        first = services_by_port.setdefault(port, service)
        if port and first != service:
            yield CheckResult(name, "failed", f"{port} is the {first} port too", choose)
            continue
        try:
            _bind(address, port)
        except (OSError, UnicodeError) as error:
            yield CheckResult(name, "failed", *_explain(error, address, port, choose))
        else:
            yield CheckResult(name, "ok", f"{port or 'some port'} is free on {address}")


def _bind(address: str, port: int) -> None:
    family, kind, _, _, where = socket.getaddrinfo(
        address.strip("[]"), port, type=socket.SOCK_STREAM
    )[0]
    with socket.socket(family, kind) as probe:
        # The server sets this too, so the connections of one that has just stopped do not count.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(where)


def _explain(error: Exception, address: str, port: int, choose: str) -> tuple[str, str]:
    number = getattr(error, "errno", None)
    if number == errno.EADDRINUSE:
        hint = f"if that is not the server that you mean to run, stop it, or {choose}"
        return f"{port} is in use{_holder(port)}", hint
    message = f"{port} cannot be bound on {address}: {getattr(error, 'strerror', error)}"
    if number == errno.EACCES:
        return message, f"a port below 1024 needs privileges; {choose}"
    return message, "give --address an address of this machine"


def _holder(port: int) -> str:
    """Name the process that listens on a port, without its arguments, which may hold a key."""
    with suppress(psutil.Error, OSError):
        for each in psutil.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.pid and each.laddr[1:] == (port,):
                return f" by `{psutil.Process(each.pid).name()}` (process {each.pid})"
    return ""

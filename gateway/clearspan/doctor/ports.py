"""Checks that the server's ports can be bound. Nothing listens on them, or connects to them."""

import errno
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress

import psutil

from .results import CheckResult

# This matches Python's arguments in the `clearspan` command, and in its front ends and console.
_CLEARSPAN_COMMAND = re.compile(r"(-\w+ )*(-m clearspan\.|(\S*/)?clearspan )")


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
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                # A server opens the console's port only under --ui.
                yield _judge_busy_port(name, port, choose, is_optional=service == "ui")
            else:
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
    message = f"{port} cannot be bound on {address}: {getattr(error, 'strerror', error)}"
    if getattr(error, "errno", None) == errno.EACCES:
        return message, f"a port below 1024 needs privileges; {choose}"
    return message, "give --address an address of this machine"


def _judge_busy_port(name: str, port: int, choose: str, is_optional: bool) -> CheckResult:
    """Fail only if the port is known to keep a server from starting.

    People who report a bug run the doctor beside their server, and often as another user.
    """
    hint = f"stop that program, or {choose}"
    with suppress(psutil.Error, OSError):
        if holder := _holder(port):
            if _CLEARSPAN_COMMAND.match(" ".join(holder.cmdline()[1:])):
                message = f"{port} is served by clearspan (process {holder.pid})"
                return CheckResult(name, "ok", message)
            # The arguments are left out, since they may hold a key.
            message = f"{port} is in use by `{holder.name()}` (process {holder.pid})"
            return CheckResult(name, "warning" if is_optional else "failed", message, hint)
    message = f"{port} is in use by a process of another user or container"
    return CheckResult(name, "warning", message, f"unless that is your server, {hint}")


def _holder(port: int) -> psutil.Process | None:
    for each in psutil.net_connections("tcp"):
        if each.status == psutil.CONN_LISTEN and each.pid and each.laddr[1:] == (port,):
            return psutil.Process(each.pid)
    return None

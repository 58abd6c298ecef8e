"""The main module of a private server. `replay/private_server.py` starts it, and describes it.

Usage: python -m clearspan.cli.private_main SOCKET_FD [flags of `clearspan serve`]
"""

import os
import signal
import socket
import sys
import threading

import msgspec

from ..replay.private_server import StartReport
from ..server.assemble import StartError
from ..server.gateway import Gateway
from ..server.lifecycle import LoadError, Ports, run
from ..settings import SettingError
from .flags import read_flags


def _stop_with_parent(channel: socket.socket) -> None:
    """Stop this server when the parent's end of the socket closes, even during a load."""
    channel.recv(1)
    os.kill(os.getpid(), signal.SIGTERM)


def _serve(channel: socket.socket, arguments: list[str]) -> None:
    def tell(report: StartReport) -> None:
        channel.sendall(msgspec.json.encode(report) + b"\n")

    async def tell_ports(_gateway: Gateway, ports: Ports) -> bool:
        tell(StartReport(ports))
        return False

    channel.set_inheritable(False)
    threading.Thread(target=_stop_with_parent, args=(channel,), daemon=True).start()
    try:
        run(*read_flags(arguments, os.environ), tell_ports)
    except LoadError as error:
        tell(StartReport(findings=error.findings))
    except (StartError, SettingError) as error:
        tell(StartReport(problem=str(error)))


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])

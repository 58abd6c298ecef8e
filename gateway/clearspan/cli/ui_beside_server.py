"""The process that `serve --ui` starts. `server/console_process.py` is the other side.

Its arguments are the listening socket's descriptor, the server's URL, the server's certificate or
"", and the hosts to allow. The debug token is in the environment, which other users cannot read.
"""

import os
import socket
import ssl
import sys
import threading
from functools import partial


def main(descriptor: str, url: str, certificate: str, *hosts: str) -> None:
    threading.Thread(target=_exit_with_server, daemon=True).start()
    from ..console.access import ConsoleAccess
    from ..console.application import console_application
    from ..console.listener import serve_until_stopped
    from ..readers.server import ServerReader

    token = os.environ["CLEARSPAN_DEBUG_TOKEN"]
    open_reader = partial(ServerReader, url, token, _trusting(certificate) if certificate else None)
    application = console_application(open_reader, ConsoleAccess(token, hosts))
    serve_until_stopped(application, socket.socket(fileno=int(descriptor)))


def _exit_with_server() -> None:
    os.read(sys.stdin.fileno(), 1)  # This returns once the server's end of the pipe has closed.
    os._exit(0)


def _trusting(certificate: str) -> ssl.SSLContext:
    """Trust this one certificate, whoever signed it. It seldom names the loopback address."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=certificate)
    return context


if __name__ == "__main__":
    main(*sys.argv[1:])

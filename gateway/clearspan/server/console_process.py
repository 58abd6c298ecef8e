"""Runs the console beside the server for `serve --ui`, in a process of its own.

The server opens the console's port and lends the socket to each process that it starts. So a taken
port stops the start, and a browser only waits while a lost process is being replaced.

The process's stdin is a pipe to which nothing is written. It closes however the server ends, even
by SIGKILL, and `cli/ui_beside_server.py` then exits.
"""

import asyncio
import re
import socket
import subprocess
import sys
from contextlib import suppress
from time import monotonic

from ..frontends.access import is_loopback
from ..settings import Settings, environment_without_secrets
from ..tasks import Tasks, rerun_on_error
from ..tracing.log import Log
from .addresses import console_link, local_url, open_port, why_not_opened
from .assemble import StartError
from .child_output import read_output

_MODULE = "clearspan.cli.ui_beside_server"
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_FIRST_RESTART_SECS = 1
_LONGEST_RESTART_SECS = 60
_DYING_SECS = 1


class ConsoleProcess:
    """Keeps one console process running until it is closed."""

    def __init__(self, settings: Settings, debug_token: str, log: Log) -> None:
        self._settings = settings
        self._token = debug_token
        self._log = log
        self._listener: socket.socket | None = None
        self._tasks = Tasks()

    def start(self, http_port: int) -> int:
        """Start the console for the server on `http_port`. Returns its port. Raises StartError."""
        settings, address = self._settings, self._settings.ui_address
        try:
            self._listener = listener = open_port(address, settings.ui_port)
        except OSError as error:
            raise StartError(
                f"cannot serve the console on {address}:{settings.ui_port}: "
                f"{why_not_opened(error)}; choose another with --ui-port or --ui-address"
            ) from None
        bound_address, port = listener.getsockname()[:2]
        scheme = "https" if settings.http_use_ssl else "http"
        arguments = [
            str(listener.fileno()),
            local_url(settings.http_address, http_port, scheme),
            _server_certificate(settings),
            *(address, *settings.ui_allow_host),
        ]
        self._tasks.spawn(rerun_on_error(lambda: self._keep_running(arguments, listener)))
        self._log.write("info", "console_serving", url=console_link(address, port))
        if not is_loopback(bound_address):
            hint = "its token and pages are not encrypted; put a proxy with TLS in front"
            self._log.write("warning", "console_plain_http", address=address, hint=hint)
        return int(port)

    async def close(self) -> None:
        await self._tasks.cancel()
        if self._listener is not None:
            self._listener.close()

    async def _keep_running(self, arguments: list[str], listener: socket.socket) -> None:
        pause_secs = _FIRST_RESTART_SECS
        while True:
            started_at = monotonic()
            try:
                ending: dict[str, object] = {"status": await self._run(arguments, listener)}
            except OSError as error:  # The machine may be out of memory or descriptors for now.
                ending = {"why": str(error)}
            if monotonic() - started_at > _LONGEST_RESTART_SECS:
                pause_secs = _FIRST_RESTART_SECS
            self._log.write("warning", "console_exited", **ending, restart_in_s=pause_secs)
            await asyncio.sleep(pause_secs)
            pause_secs = min(2 * pause_secs, _LONGEST_RESTART_SECS)

    async def _run(self, arguments: list[str], listener: socket.socket) -> int:
        """Run one process to its end, and return its status, which is -N after signal N."""
        process = subprocess.Popen(
            # -P keeps the working directory's modules from hiding ours.
            [sys.executable, "-P", "-m", _MODULE, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[listener.fileno()],
            env=environment_without_secrets()
            | {"CLEARSPAN_DEBUG_TOKEN": self._token, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # A Ctrl-C is for the server, which then ends this process.
        )
        assert process.stdin is not None
        try:
            await read_output(process, self._log_output)
            return await asyncio.to_thread(process.wait)
        finally:
            process.stdin.close()
            process.kill()  # It only reads, so it has nothing to save.
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(process.wait, _DYING_SECS)

    def _log_output(self, text: str) -> None:
        self._log.write("warning", "console_output", text=text.replace(self._token, "<token>"))


def _server_certificate(settings: Settings) -> str:
    """Return the HTTP port's own certificate, without its chain or a key in the same file."""
    if not (settings.http_use_ssl and settings.http_server_cert):
        return ""
    try:
        found = _CERTIFICATE.search(settings.http_server_cert.read_text(errors="replace"))
    except OSError:
        found = None
    if found is None:
        raise StartError(f"--ui cannot read a certificate from {settings.http_server_cert}")
    return found[0]

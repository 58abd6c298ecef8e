"""Runs a server that only this process uses: on loopback, on free ports, with a state of its own.

It is a child process, whose main module is `cli/private_main.py`. The child says on a socket how
its start went, and stops when that socket closes, so it cannot outlive this process.
"""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from clearspan_engines.findings.finding import Finding

from ..readers.server import ServerReader
from ..settings import FLAGS
from .errors import ModelsFailedError, ReplayError

_HOST = "127.0.0.1"
_STOP_SECS = 20


class StartReport(msgspec.Struct):
    """What the child says, once: its ports, or else why it did not start."""

    ports: dict[str, int] = {}
    findings: list[Finding] = []
    problem: str = ""


@dataclass(frozen=True)
class PrivateServer:
    """A running private server. Its addresses are `host:port`."""

    pid: int
    http_address: str
    grpc_address: str
    metrics_address: str
    debug_token: str
    state_dir: Path
    log_file: Path

    @property
    def url(self) -> str:
        return f"http://{self.http_address}"

    def reader(self) -> ServerReader:
        return ServerReader(self.url, self.debug_token)


@contextmanager
def private_server(
    repository: Path,
    flags: Sequence[str] = (),
    *,
    variables: Mapping[str, str] | None = None,
    start_secs: float | None = None,
) -> Iterator[PrivateServer]:
    """Serve `repository` with further flags of `clearspan serve`, and wait for its models.

    `variables` are added to its environment. Raises ModelsFailedError if a model does not load,
    ReplayError if nothing starts, and TimeoutError if the start takes over `start_secs`.
    """
    token = secrets.token_urlsafe(32)
    ours, theirs = socket.socketpair()
    with tempfile.TemporaryDirectory(prefix="clearspan-server-") as folder, ours, theirs:
        state_dir, log_file = Path(folder, "state"), Path(folder, "server.log")
        command = [
            *(sys.executable, "-P", "-m", "clearspan.cli.private_main", str(theirs.fileno())),
            f"--model-repository={repository.absolute()}",
            *(f"--{name}-address={_HOST}" for name in ("http", "grpc", "metrics")),
            *(f"--{name}-port=0" for name in ("http", "grpc", "metrics")),
            f"--state-dir={state_dir}",
            "--exit-timeout-secs=0",
            *flags,
        ]
        with log_file.open("ab") as log:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**_environment(), **(variables or {}), "CLEARSPAN_DEBUG_TOKEN": token},
                pass_fds=[theirs.fileno()],
                # Ctrl-C must reach only this process, which then stops the server in order.
                start_new_session=True,
            )
        try:
            theirs.close()
            ours.settimeout(start_secs)
            ports = _await_ports(ours, log_file)
            http, grpc, metrics = (
                f"{_HOST}:{ports[name]}" if name in ports else ""
                for name in ("http", "grpc", "metrics")
            )
            yield PrivateServer(process.pid, http, grpc, metrics, token, state_dir, log_file)
        finally:
            _stop(process)


def only_models(names: Sequence[str]) -> list[str]:
    """Return the flags that load just these models, and let a client load them again."""
    return ["--model-control-mode=explicit", *(f"--load-model={name}" for name in names)]


def _environment() -> dict[str, str]:
    """Leave out the live server's settings, which would share its Redis and its collector."""
    settings = {flag.variable for flag in FLAGS}
    return {
        name: value
        for name, value in os.environ.items()
        if name not in settings and not name.startswith("OTEL_")
    }


def _await_ports(channel: socket.socket, log_file: Path) -> dict[str, int]:
    with channel.makefile("rb") as lines:
        line = lines.readline()
    if not line:
        last_words = log_file.read_text(errors="replace").strip().rpartition("\n")[2]
        raise ReplayError(f"A private server did not start: {last_words or 'it gave no reason'}")
    report = msgspec.json.decode(line, type=StartReport)
    if report.findings:
        raise ModelsFailedError(report.findings)
    if report.problem:
        raise ReplayError(f"A private server did not start: {report.problem}.")
    return report.ports


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_STOP_SECS)
    except subprocess.TimeoutExpired:
        pass
    finally:  # A second Ctrl-C also comes here. The workers die with their gateway.
        process.kill()
        process.wait()

"""Starts and ends a server process. Every suite and benchmark goes through this."""

import contextlib
import fcntl
import os
import random
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

HOST = "127.0.0.1"
SERVICES = ("http", "grpc", "metrics")
CLEARSPAN = str(Path(sys.executable).with_name("clearspan"))
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
# The server starts, and is ready, even if some of its models fail to load.
LENIENT = ("--exit-on-error=false", "--strict-readiness=false")

_handed_out = set()
_lock = threading.Lock()
# A process reserves port N by locking byte N of this file. The locks last until it exits.
_RESERVATIONS_PATH = Path(tempfile.gettempdir(), f"clearspan-test-ports-{os.getuid()}")
_reservations = os.open(_RESERVATIONS_PATH, os.O_RDWR | os.O_CREAT, 0o600)
# conftest.py fills this before each test. It stays empty in the benchmarks, which need the GPUs.
GPU_VARIABLES = {}


def free_port():
    """Reserve a port below the ephemeral range, where no outgoing connection can take it.

    A server takes a second to bind its port. Without the reservation, a test in another process
    could choose the same one in that time.
    """
    while True:
        port = random.SystemRandom().randrange(20000, 32000)
        with _lock, socket.socket() as sock, contextlib.suppress(OSError):
            if port not in _handed_out:
                # The lock comes first, since even this brief bind could fail its owner's server.
                fcntl.lockf(_reservations, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
                sock.bind((HOST, port))
                _handed_out.add(port)
                return port


def server_command(text=None):
    """`text`, else SERVER_CMD, else the `clearspan serve` that is installed beside this Python."""
    command = shlex.split(text or os.environ.get("SERVER_CMD", "")) or [CLEARSPAN, "serve"]
    if program := shutil.which(command[0]):
        command[0] = str(Path(program).absolute())
    return command


def isolated_environment(directory):
    """Keeps a process away from the user's own clearspan settings and debug token."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith("CLEARSPAN_")}
    config = {"XDG_CONFIG_HOME": str(Path(directory, "config"))}
    return kept | NO_TELEMETRY | GPU_VARIABLES | config


class ServerProcess:
    """Runs in `directory`, on loopback, in a process group of its own."""

    def __init__(
        self, directory, repository, flags=(), *, env=None, command=None, ports=None, output=None
    ):
        """`output` is where the server writes, if not to the file that `log` reads.

        `repository` is None for a server that has only --llm.
        """
        self.directory = Path(directory)
        self.ports = ports or {service: free_port() for service in SERVICES}
        self.address = {service: f"{HOST}:{port}" for service, port in self.ports.items()}
        self.env = isolated_environment(directory) | (env or {})
        self.log_path = self.directory / "server.log"
        arguments = [*(command or server_command())]
        if repository is not None:
            arguments += ["--model-repository", str(repository)]
        for service, port in self.ports.items():
            arguments += [f"--{service}-address", HOST, f"--{service}-port", str(port)]
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [*arguments, *flags],
                cwd=self.directory,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=output or log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def log(self):
        return self.log_path.read_text(errors="replace")

    def terminate(self):
        self.process.terminate()

    def reap(self, timeout):
        """Wait for the exit, then end whatever is left of the process group started here."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

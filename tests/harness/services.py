"""Third-party servers that a test starts, on loopback."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import httpx

from .util import TIMEOUT, wait_until


@contextlib.contextmanager
def service(directory, command, ready_url=None, *, env=None, client=None, **options):
    """Runs `command` in a process group of its own, and waits until `ready_url` answers 200."""
    log_path = directory / f"{Path(command[0]).name}.log"
    with log_path.open("ab") as log:
        options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | options
        process = subprocess.Popen(
            command, cwd=directory, env=os.environ | (env or {}), start_new_session=True, **options
        )

    def is_ready():
        assert process.poll() is None, f"{command[0]} exited:\n{log_path.read_text()[-3000:]}"
        with contextlib.suppress(httpx.TransportError):
            return (client or local).get(ready_url).status_code == 200

    try:
        with httpx.Client(trust_env=False) as local:
            if ready_url:
                wait_until(is_ready, f"{command[0]} is ready", 5 * TIMEOUT)
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

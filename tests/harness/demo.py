"""Runs `clearspan demo`, and the commands that it suggests."""

import subprocess

from .launch import isolated_environment
from .util import TIMEOUT

ANY_PORTS = ["--http-port=0", "--grpc-port=0", "--metrics-port=0"]


def run(command, directory):
    return subprocess.run(
        command,
        cwd=directory,
        env=isolated_environment(directory),
        capture_output=True,
        text=True,
        timeout=3 * TIMEOUT,
    )

"""The suite runs in several processes, which must not start servers on the same port."""

import subprocess
import sys
from pathlib import Path

from harness import TIMEOUT

# Two processes that chose this many ports independently would share about twenty.
TAKE_PORTS = """
import sys
from harness.launch import free_port
print(*[free_port() for _ in range(500)], flush=True)
sys.stdin.read()
"""


def test_two_processes_never_get_the_same_port():
    command = [sys.executable, "-c", TAKE_PORTS]
    options = {"cwd": Path(__file__).parents[1], "stdout": subprocess.PIPE}

    with subprocess.Popen(command, stdin=subprocess.PIPE, **options) as first:
        held = first.stdout.readline().split()
        second = subprocess.run(command, input=b"", timeout=TIMEOUT, check=True, **options)

    assert len({*held, *second.stdout.split()}) == 1000

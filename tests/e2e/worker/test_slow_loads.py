"""A load that stays on one line is a stall only if it has stopped working."""

from harness import NUMBERS, python_model

SOURCE = """
import ctypes
import subprocess
import sys
import time

READ = "import time\\nfor _ in range(70): open('/dev/zero', 'rb').read(1 << 20); time.sleep(0.05)"


class TritonPythonModel:
    def initialize(self, args):
        {line}

    def execute(self, requests):
        return []
"""
LOADS = {
    "reads": "exec(READ)",
    "waits_for_a_reader": "subprocess.run([sys.executable, '-c', READ])",
    # A function of a PyDLL keeps the GIL, as some libraries do while they load a model.
    "holds_the_gil_for_a_reader": (
        "ctypes.PyDLL(None).waitpid(subprocess.Popen([sys.executable, '-c', READ]).pid, None, 0)"
    ),
    "sleeps": "time.sleep(5)",
    "holds_the_gil": "ctypes.PyDLL(None).sleep(5)",
}
MODELS = [python_model(name, NUMBERS, SOURCE.format(line=line)) for name, line in LOADS.items()]
FLAGS = ["--stall-secs=1.5", "--model-load-thread-count=8"]


def test_only_the_loads_that_did_nothing_are_stalls(server):
    stalls = {each["context"]["model"]: each for each in server.findings("stall")}

    assert stalls.keys() == {"sleeps", "holds_the_gil"}
    assert [each["count"] for each in stalls.values()] == [1, 1]
    assert all(each["context"]["where"].endswith("model.py:13") for each in stalls.values())

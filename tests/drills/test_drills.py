"""Each drill runs in a process of its own, where every descendant is the drill's to end."""

import subprocess
import sys
from pathlib import Path

import pytest

from drills import DRILLS
from drills.resources import PRIVATE_MOUNT
from harness.needs import program


@pytest.mark.parametrize("name", DRILLS)
def test_holds(name, tmp_path):
    if name == "out_of_descriptors":
        program("prlimit")
    if (
        name == "full_disk"
        and subprocess.run([program("unshare"), *PRIVATE_MOUNT[1:], "true"]).returncode
    ):
        pytest.skip("needs user namespaces, to mount a small disk")
    result = subprocess.run(
        [sys.executable, "-m", "drills", "--only", name, "--logs", tmp_path],
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(result.stdout)
    log = "".join(path.read_text(errors="replace")[-3000:] for path in tmp_path.glob("*.log"))
    assert result.returncode == 0, f"{result.stdout}\nThe end of the server's log:\n{log}"

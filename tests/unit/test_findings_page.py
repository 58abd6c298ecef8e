"""docs/findings.md is generated from the catalogue."""

import subprocess
import sys
from pathlib import Path

from harness.needs import ROOT


def test_the_reference_page_is_current():
    command = [Path(sys.executable).with_name("clearspan"), "explain", "--markdown"]
    generated = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    is_current = (ROOT / "docs/findings.md").read_text() == generated

    assert is_current, "run: clearspan explain --markdown > docs/findings.md"

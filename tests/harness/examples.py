"""Runs an example as its README says to, in a copy."""

import shutil
import subprocess
import sys

import pytest

from .needs import ROOT
from .server import Server

_UNREACHABLE = 3


def run_script(folder, *arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)


def downloaded(name, directory):
    """A copy of examples/NAME in which download.py has run."""
    folder = shutil.copytree(ROOT / "examples" / name, directory / name)
    download = run_script(folder, "download.py")
    if download.returncode == _UNREACHABLE:
        pytest.skip(f"needs huggingface.co: {download.stderr[-200:]}")
    assert download.returncode == 0, download.stderr
    return folder


def serve(folder):
    (folder / "repository").symlink_to("models")
    return Server(folder, [])


def assert_own_tests_pass(folder):
    """Run an example's tests from outside its folder, as its README does. None may skip."""
    run = run_script(folder.parent, "-m", "pytest", "-q", folder.name)
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout + run.stderr

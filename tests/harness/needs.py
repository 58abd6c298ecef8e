"""What a test needs beyond the virtualenv. Without it the test skips, which CI forbids."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".tools"  # where the scripts in .ci/install put what is not Debian's


def program(name):
    """The path of a system program."""
    path = shutil.which(name, path=os.pathsep.join((str(TOOLS / "bin"), os.environ["PATH"])))
    return path or pytest.skip(f"needs the program `{name}`; .ci/install has the scripts")


def model_environment(name):
    """The path of an environment for EXECUTION_ENV_PATH."""
    path = TOOLS / "environments" / name
    return path if path.exists() else pytest.skip("needs .ci/install/model-environments.sh")


def triton_command():
    """Runs the real Triton."""
    if not (TOOLS / "triton").exists():
        pytest.skip("needs .ci/install/triton.sh")
    return [str(ROOT / "benchmarks/tritonserver")]


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="only `gpu` tests may skip")


def _forbid_skip(report):
    report.outcome, report.longrepr = "failed", f"--forbid-skips: {report.longrepr[2]}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    may_skip = item.get_closest_marker("gpu") or not item.config.getoption("--forbid-skips")
    if report.skipped and not may_skip and not hasattr(report, "wasxfail"):
        _forbid_skip(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.skipped and collector.config.getoption("--forbid-skips"):
        _forbid_skip(report)
    return report

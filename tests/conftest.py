"""The fixtures and hooks live in the harness package, which every suite shares."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness")

from harness.launch import GPU_VARIABLES, NO_TELEMETRY  # noqa: E402

pytest_plugins = ["harness.fixtures", "harness.needs"]

os.environ.update(NO_TELEMETRY)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# vLLM and the chaos run fill both cores. Drills and incidents have deadlines of a few seconds,
# which a busy neighbour could make them miss.
SERIAL_FOLDERS = {
    Path(__file__).parent / name for name in ("chaos", "drills", "incidents", "e2e/llm")
}


def pytest_ignore_collect(collection_path, config):
    """Under `-m gpu`, import only the files with such tests. Others need tools a host may lack."""
    if config.getoption("markexpr") != "gpu":
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    return None if any(b"mark.gpu" in file.read_bytes() for file in files) else True


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent in SERIAL_FOLDERS:
            item.add_marker("serial")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Show the GPUs only to a `gpu` test's children, since a model gets an instance on each.

    This process keeps its own variable, because CUDA reads that only once.
    """
    GPU_VARIABLES.clear()
    if not item.get_closest_marker("gpu"):
        GPU_VARIABLES["CUDA_VISIBLE_DEVICES"] = ""

"""The fixtures and hooks live in the harness package, which every suite shares."""

import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness")

from harness.launch import NO_TELEMETRY  # noqa: E402

pytest_plugins = ["harness.fixtures", "harness.needs"]

os.environ.update(NO_TELEMETRY)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

"""The fixtures and hooks live in the harness package, which every suite shares."""

import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness")

from harness.fixtures import *  # noqa: E402, F403
from harness.launch import NO_TELEMETRY  # noqa: E402

os.environ.update(NO_TELEMETRY)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

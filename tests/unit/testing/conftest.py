from functools import partial

import pytest

from harness.model_folders import write_model


@pytest.fixture
def write(tmp_path):
    """Writes a model from the methods of its class, and returns its folder."""
    return partial(write_model, tmp_path / "my models")

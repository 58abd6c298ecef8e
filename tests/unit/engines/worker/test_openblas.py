"""A fork starts the threads of an OpenBLAS that would deadlock if it started them itself."""

from pathlib import Path

import numpy  # noqa: F401 - It loads OpenBLAS.
import pytest

from clearspan_engines.worker import openblas

pytestmark = pytest.mark.skipif(
    b"openblas" not in Path("/proc/self/maps").read_bytes(), reason="numpy has another BLAS"
)


@pytest.mark.parametrize(("version", "is_faulty"), [(b"OpenBLAS 0.", True), (b"OpenBLAS 9", False)])
def test_only_the_faulty_version_has_its_threads_started(monkeypatch, version, is_faulty):
    monkeypatch.setattr(openblas, "_FAULTY_VERSION", version)

    statuses = {start() for start in openblas.find_pool_starters()}

    assert statuses == ({0} if is_faulty else set())

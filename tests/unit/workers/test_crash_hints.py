"""A worker's death is blamed on native code or a missing package only when that is the cause."""

import signal
from types import SimpleNamespace

import pytest

from clearspan.workers.crashes import explain_crash

LOAD = SimpleNamespace(model="m", version="1", instance="m_0", directory="/m", label="models/m")


@pytest.mark.parametrize(
    ("status", "output", "advice"),
    [
        (-signal.SIGSEGV, "", "native code"),
        (-signal.SIGILL, "", "this CPU"),
        (-signal.SIGBUS, "", "/dev/shm"),
        (-signal.SIGALRM, "", "what sent it"),
        (1, "ModuleNotFoundError: No module named 'numpy'\n", "numpy and msgspec"),
        (1, "warning: No module named 'apex'\nloading weights\n", "os._exit"),
        (127, "python: error while loading shared libraries: libpython3.10.so", "own system"),
    ],
)
def test_the_hint_fits_how_the_worker_died(status, output, advice):
    assert advice in explain_crash(LOAD, status, "", output, loading=True).hint

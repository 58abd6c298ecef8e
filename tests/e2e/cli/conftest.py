import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e.cli.shelf import MODELS, embed
from harness import Server


@pytest.fixture(scope="package", autouse=True)
def plain_environment():
    # A test run that was started in the background would pass on its deafness to Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("COLUMNS", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="package")
def server(tmp_path_factory, plain_environment):
    """One for all of these modules, so no test may count on being its only client."""
    with Server(tmp_path_factory.mktemp("cli"), MODELS, ["--stall-secs", "600"]) as server:
        for _ in range(20):  # what is usual
            embed(server, "what a great day")
        yield server


@pytest.fixture
def background():
    """Runs requests that wait at a gate. It leaves them be: the gate may still be shut."""
    pool = ThreadPoolExecutor(4)
    yield pool.submit
    pool.shutdown(wait=False)

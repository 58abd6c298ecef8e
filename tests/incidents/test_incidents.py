"""Every fault is explained or does not happen, and no healthy model raises an alarm."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from incidents.serving import end_all
from incidents.verdicts import read_incidents, run

INCIDENTS = read_incidents()
SERVERS_AT_A_TIME = 3  # an incident mostly waits: for a stall, or to see that no alarm comes


@pytest.fixture(scope="module")
def verdict_of(request):
    """Scores the selected incidents ahead of their tests."""
    pool, started = ThreadPoolExecutor(SERVERS_AT_A_TIME), {}

    def start(folder):
        if folder not in started:
            started[folder] = pool.submit(run, folder, INCIDENTS[folder], peer=False)
        return started[folder]

    if not hasattr(request.config, "workerinput"):  # under xdist, each worker has only a share
        for item in request.session.items:
            if item.path == request.path:
                start(item.callspec.params["folder"])
    yield lambda folder: start(folder).result()
    if not all(future.done() for future in started.values()):
        end_all()
    pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("folder", INCIDENTS, ids=lambda folder: folder.name)
def test_incident(folder, verdict_of):
    verdict = verdict_of(folder)

    assert not verdict.problems, "\n".join(verdict.evidence)

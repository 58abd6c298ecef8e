"""Fixtures. A test module sets MODELS and, if it needs to, FLAGS."""

import pytest

from .browser import chromium, watched_page
from .clients import Client, Stream
from .console import console_of
from .server import Server
from .util import TIMEOUT, Gate


@pytest.fixture(scope="session")
def stopping():
    """Servers that were told to stop. They wind down while the next module starts."""
    servers = []
    yield servers
    for server in servers:
        server.reap(TIMEOUT)


@pytest.fixture(scope="module")
def server(request, tmp_path_factory, stopping):
    module = request.module
    directory = tmp_path_factory.mktemp(module.__name__.rpartition(".")[2])
    server = Server(directory, module.MODELS, getattr(module, "FLAGS", ()))
    try:
        server.wait_started()
        yield server
    finally:
        server.terminate()
        stopping.append(server)


@pytest.fixture(params=["http", "grpc"])
def client(request, server):
    """Runs the test once over each protocol."""
    with Client(server, request.param) as client:
        yield client


@pytest.fixture
def http_client(server):
    with Client(server, "http") as client:
        yield client


@pytest.fixture
def grpc_client(server):
    with Client(server, "grpc") as client:
        yield client


@pytest.fixture
def stream(server):
    with Stream(server) as stream:
        yield stream


@pytest.fixture(scope="module")
def console(server):
    with console_of(server) as console:
        yield console


# Playwright keeps an event loop running, which must be gone before another module starts one.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A tab. The test fails if it logs an error, or sends a request to another host."""
    with watched_page(browser) as page:
        yield page
        assert page.complaints == []


@pytest.fixture
def new_gate(tmp_path):
    gates = []

    def make():
        gates.append(Gate(tmp_path / f"gate{len(gates)}"))
        return gates[-1]

    yield make
    for gate in gates:
        gate.open()


@pytest.fixture
def gate(new_gate):
    return new_gate()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Show the end of the server's log under each failure."""
    report = yield
    server = getattr(item, "funcargs", {}).get("server")
    if report.failed and hasattr(server, "log"):
        report.sections.append(("server log", server.log()[-3000:]))
    return report

"""What is particular to --frontends. `make test-frontends` runs the other suites with it."""

import http.client
import json
import resource
import socket
import threading
import uuid
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from harness import (
    NUMBERS,
    TIMEOUT,
    Client,
    Model,
    Server,
    ints,
    json_tensor,
    param,
    probe,
    scale,
    wait_until,
)
from harness.launch import HOST
from harness.server import is_frontend

MIB = 1 << 20
MODELS = [probe("probe", "instance_group { count: 2 }"), scale("double", 2), scale("moving", 1)]
FLAGS = ["--frontends=2", "--model-control-mode=explicit", "--load-model=*"]
BODY = {"inputs": [json_tensor("IN", ints([21]))]}


def frontends(server):
    return list(filter(is_frontend, psutil.Process(server.process.pid).children()))


class Connection:
    """A keep-alive connection, and the front end that serves it."""

    def __init__(self, server):
        self.http = http.client.HTTPConnection(HOST, server.ports["http"], timeout=TIMEOUT)
        self.http.request("GET", "/v2/health/live")
        self.http.getresponse().read()
        port = self.http.sock.getsockname()[1]
        (self.frontend,) = (
            process
            for process in frontends(server)
            if any(each.raddr and each.raddr.port == port for each in process.net_connections())
        )

    def send(self, path, body=None):
        self.http.request("POST", path, json.dumps(body) if body else b"")

    def read(self):
        response = self.http.getresponse()
        return response.status, json.loads(response.read() or "null")

    def post(self, path, body=None):
        self.send(path, body)
        return self.read()

    def infer(self, model, body=BODY):
        return self.post(f"/v2/models/{model}/infer", body)

    def close(self):
        self.http.close()


def one_to_each(server, stack):
    """Open a connection to each of the two front ends."""
    by_frontend = {}

    def has_both():
        connection = stack.enter_context(closing(Connection(server)))
        by_frontend.setdefault(connection.frontend.pid, connection)
        return len(by_frontend) == 2

    wait_until(has_both, "both front ends serve")
    return list(by_frontend.values())


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_connections_are_spread_evenly(server, stack):
    pids = [stack.enter_context(closing(Connection(server))).frontend.pid for _ in range(9)]

    assert {pids.count(pid) for pid in pids} <= {3, 4, 5, 6}


def test_a_request_is_on_record_as_soon_as_it_is_answered(server, stack):
    first, _ = one_to_each(server, stack)
    before = server.metric("clearspan_requests_total", model="double") or 0

    for count in range(1, 30):
        assert first.infer("double")[1]["outputs"][0]["data"] == [42]
        assert server.metric("clearspan_requests_total", model="double") == before + count


def test_a_load_on_one_front_end_is_known_at_once_on_the_other(server, stack):
    first, second = one_to_each(server, stack)

    for _ in range(3):
        assert first.post("/v2/repository/models/double/unload")[0] == 200
        status, error = second.infer("double")
        assert (status, error["code"]) == (404, "unknown_model")
        assert first.post("/v2/repository/models/double/load")[0] == 200
        assert second.infer("double")[0] == 200


def test_no_request_fails_or_names_the_wrong_version_while_versions_change(server, stack):
    connections, answers, done = one_to_each(server, stack), [], threading.Event()

    def send(connection):
        while not done.is_set():
            answers.append(connection.infer("moving"))

    threads = [threading.Thread(target=send, args=(each,)) for each in connections]
    for thread in threads:
        thread.start()
    try:
        for version in range(2, 7):
            config = NUMBERS + param("factor", version)
            Model("moving", "scale.py", config, versions=(version,)).write(server.repository)
            server.http.post("/v2/repository/models/moving/load").raise_for_status()
    finally:
        done.set()
        for thread in threads:
            thread.join()

    assert {status for status, _ in answers} == {200}
    seen = {(int(reply["model_version"]), reply["outputs"][0]["data"][0]) for _, reply in answers}
    assert len(seen) > 1 and all(value == 21 * version for version, value in seen)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_large_tensors_arrive_whole_and_their_memory_is_given_back(server, protocol):
    def mappings():
        return sum(
            Path(f"/proc/{p.pid}/maps").read_text().count("memfd") for p in frontends(server)
        )

    before = mappings()
    with Client(server, protocol) as client:
        for size in (40_000, 300_000, 5_000_000):
            values = np.arange(size, dtype=np.int32)
            assert np.array_equal(client.infer("double", {"IN": values})["OUT"], 2 * values)
    wait_until(lambda: mappings() == before, "the workers' blocks are unmapped")


def test_a_front_end_that_dies_fails_only_its_own_requests_and_is_replaced(server, stack, gate):
    doomed, spared = one_to_each(server, stack)
    for connection, id in ((doomed, "doomed"), (spared, "spared")):
        connection.send("/v2/models/probe/infer", BODY | {"id": id, "parameters": gate.parameters})
    wait_until(lambda: len(server.debug("traces", status="running")["traces"]) == 2, "both run")
    server.http.close()  # Its idle connection may be on the front end that is about to die.

    doomed.frontend.kill()

    with pytest.raises(ConnectionError):
        doomed.read()
    # The client can notice the death before the scheduler does. If the gate opened in between, the
    # model would answer the doomed request, and count it as a success.
    wait_until(lambda: "frontend_exited" in server.log(), "the scheduler notices the death")
    gate.open()
    assert spared.read()[0] == 200
    server.http = type(server.http)(base_url=server.http.base_url, timeout=TIMEOUT, trust_env=False)
    (finding,) = wait_until(lambda: server.findings("frontend_exited"), "the death is reported")
    assert "signal 9" in finding["message"]
    wait_until(lambda: '"frontend_lost"' in server.log(), "the restart is logged")
    assert "frontend_exited" in json.dumps(server.trace("doomed"))
    assert server.metric("nv_inference_request_failure", model="probe", reason="CANCELED") == 1
    assert server.metric("clearspan_inflight_bytes") == 0
    assert all(each.infer("double")[0] == 200 for each in one_to_each(server, stack))


def test_a_region_reaches_every_front_end_even_after_its_name_is_unlinked(server, stack):
    path = Path(f"/dev/shm/clearspan-test-{uuid.uuid4().hex}")
    path.write_bytes(np.int32([4]).tobytes())
    first, _ = one_to_each(server, stack)
    try:
        region = {"key": f"/{path.name}", "offset": 0, "byte_size": 4}
        assert first.post("/v2/systemsharedmemory/region/r/register", region)[0] == 200
    finally:
        path.unlink()
    tensor = {"name": "IN", "datatype": "INT32", "shape": [1]}
    tensor["parameters"] = {"shared_memory_region": "r", "shared_memory_byte_size": 4}

    first.frontend.kill()
    wait_until(lambda: not first.frontend.is_running(), "it has gone")

    connections = one_to_each(server, stack)
    for connection in connections:
        assert connection.infer("double", {"inputs": [tensor]})[1]["outputs"][0]["data"] == [8]
    assert connections[0].post("/v2/systemsharedmemory/unregister")[0] == 200
    assert connections[1].infer("double", {"inputs": [tensor]})[0] == 404


def test_a_stopped_front_end_soon_gets_no_new_connection(server):
    def is_answered():
        with socket.create_connection((HOST, server.ports["http"]), 1) as sock:
            sock.sendall(b"GET /v2/health/live HTTP/1.1\r\nhost: localhost\r\n\r\n")
            with suppress(TimeoutError):
                return sock.recv(12) == b"HTTP/1.1 200"
        return False

    stopped = frontends(server)[0]
    stopped.suspend()
    try:
        wait_until(lambda: all(is_answered() for _ in range(8)), "the other takes them all")
    finally:
        stopped.resume()


def test_connections_for_a_frozen_front_end_leave_the_scheduler_some_descriptors(tmp_path, stack):
    with Server(tmp_path, [scale("double", 2)], ["--frontends=1"]) as server:
        scheduler, (frozen,) = psutil.Process(server.process.pid), frontends(server)
        limit = scheduler.num_fds() + 100
        scheduler.rlimit(resource.RLIMIT_NOFILE, (limit, limit))

        def is_refusing():
            for _ in range(50):
                socket.create_connection((HOST, server.ports["http"]), TIMEOUT).close()
            return "too_many_connections" in server.log()

        frozen.suspend()
        try:
            wait_until(is_refusing, "the scheduler closes new connections")
            wait_until(lambda: scheduler.num_fds() < limit - 32, "it has descriptors to spare")
        finally:
            frozen.resume()

        wait_until(lambda: scheduler.num_fds() < limit - 80, "the front end has taken them")
        assert stack.enter_context(closing(Connection(server))).infer("double")[0] == 200


def test_limits_and_keys_hold_across_front_ends(tmp_path, stack, gate):
    keys = tmp_path / "keys"
    keys.write_text("a-long-enough-key\n")
    flags = ["--frontends=2", f"--max-model-inflight-bytes={MIB}", "--max-connections=6"]
    with Server(tmp_path, MODELS, [*flags, f"--api-key-file={keys}"]) as server, stack:
        keys.write_text("a-key-that-came-later\n")
        server.http.close()
        frontends(server)[0].kill()
        wait_until(lambda: "frontend_exited" in server.log(), "the death is noticed")
        wait_until(lambda: len(frontends(server)) == 2, "it is replaced")

        def fresh_pair():
            with ExitStack() as attempt:
                pair = [attempt.enter_context(closing(Connection(server))) for _ in range(2)]
                if pair[0].frontend != pair[1].frontend:
                    stack.push(attempt.pop_all())
                    return pair
            return None

        def send(connection, body, key="a-long-enough-key"):
            headers = {"authorization": f"Bearer {key}"}
            connection.http.request("POST", "/v2/models/probe/infer", json.dumps(body), headers)

        holder, other = wait_until(fresh_pair, "both front ends serve")
        for connection in (holder, other):
            send(connection, BODY, "a-key-that-came-later")
            assert connection.read()[0] == 401

        large = [json_tensor("IN", np.zeros(MIB // 4, np.int32))]
        send(holder, {"inputs": large, "parameters": gate.parameters})
        gate.wait_for("entered")
        send(other, BODY)
        status, error = other.read()
        assert (status, error["code"]) == (503, "overloaded")
        gate.open()
        assert holder.read()[0] == 200

        admitted = []
        for _ in range(8):
            connection = http.client.HTTPConnection(HOST, server.ports["http"], timeout=TIMEOUT)
            stack.callback(connection.close)
            connection.request("GET", "/v2", headers={"authorization": "Bearer a-long-enough-key"})
            admitted.append(connection.getresponse().status == 200)
        assert 4 <= sum(admitted) <= 6 and not admitted[-1]


def test_front_ends_go_when_the_scheduler_is_killed(tmp_path):
    with Server(tmp_path, [scale("double", 2)], ["--frontends=2"]) as server:
        processes = frontends(server)
        server.process.kill()

        def are_gone():
            return all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes)

        assert len(processes) == 2
        wait_until(are_gone, "the front ends have exited")


def test_a_signal_to_every_process_still_drains(tmp_path, gate):
    with (
        Server(tmp_path, MODELS[:1], ["--frontends=2"]) as server,
        Client(server, "http") as client,
    ):
        held = client.submit("probe", {"IN": ints([1])}, parameters=gate.parameters)
        gate.wait_for("entered")
        for process in frontends(server):
            process.terminate()
        server.process.terminate()
        wait_until(lambda: '"open_requests": 1' in server.log(), "the server drains")
        gate.open()

        assert "REPORT" in held.result(TIMEOUT)
        assert server.process.wait(TIMEOUT) == 0
        assert "frontend_exited" not in server.log() and "frontend_lost" not in server.log()

"""A fresh server for each incident."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import httpx
from tritonclient.grpc import service_pb2_grpc

from harness.launch import LENIENT, ServerProcess

STALL_SECS = 2
START_SECS = 60.0  # for the server to load the repository
DEADLINE_SECS = 12.0  # for each request; running into it is a hang
STOP_SECS = 4.0  # between SIGTERM and SIGKILL

Table = dict[str, Any]


class UnscorableError(Exception):
    """The server did not start, or does not offer what scoring needs."""


@dataclass
class Server:
    """A running server."""

    http: httpx.Client
    rpc: Any
    process: ServerProcess


_lock = threading.Lock()
_running: set[ServerProcess] = set()
_closing = threading.Event()


@contextlib.contextmanager
def serve(workdir: Path) -> Iterator[Server]:
    """Run SERVER_CMD on `workdir`/models, then end its whole process group."""
    env = {"CLEARSPAN_STALL_SECS": str(STALL_SECS)}
    with _lock:
        if _closing.is_set():
            raise UnscorableError("interrupted")
        try:
            process = ServerProcess(workdir, workdir / "models", LENIENT, env=env)
        except OSError as error:
            raise UnscorableError(f"cannot run SERVER_CMD: {error}") from error
        _running.add(process)
    url = f"http://{process.address['http']}"
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    try:
        with (
            httpx.Client(base_url=url, timeout=DEADLINE_SECS, trust_env=False) as http,
            grpc.insecure_channel(process.address["grpc"], options) as channel,
        ):
            server = Server(http, service_pb2_grpc.GRPCInferenceServiceStub(channel), process)
            wait_until_loaded(server)
            yield server
    finally:
        process.terminate()
        process.reap(STOP_SECS)
        with _lock:
            _running.discard(process)


def end_all() -> None:
    """Kill the servers that are running, and start no more."""
    with _lock:
        _closing.set()
        for process in _running:
            process.reap(0)


def model_index(server: Server) -> list[Table]:
    """Return the repository index, or nothing if the server does not give one."""
    with contextlib.suppress(httpx.HTTPError, ValueError):
        reply = server.http.post("/v2/repository/index", json={})
        if reply.is_success:
            return list(reply.json())
    return []


def wait_until_loaded(server: Server) -> None:
    """Wait until the server is ready and no model is still loading."""
    end = time.monotonic() + START_SECS
    while time.monotonic() < end:
        if (status := server.process.process.poll()) is not None:
            last = server.process.log().strip().rpartition("\n")[2]
            raise UnscorableError(f"server exited with {status}: {last}")
        with contextlib.suppress(httpx.HTTPError):
            if server.http.get("/v2/health/ready").is_success and all(
                model.get("state") != "LOADING" for model in model_index(server)
            ):
                return
        time.sleep(0.1)
    raise UnscorableError(f"hang: server not ready after {START_SECS:.0f} s")

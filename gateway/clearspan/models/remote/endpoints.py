"""The servers behind a remote model: finds them, checks their health, and picks one."""

import asyncio
import socket
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from ...kserve import CHANNEL_OPTIONS, COLD_IS_READY
from ...tasks import Tasks, reporting_exceptions, rerun_on_error

_CHECK_SECS = 1.0
_CHECK_TIMEOUT_SECS = 6.0  # A model's own `is_ready` may take 5 seconds.
_RESOLVE_SECS = 5.0
_CHANNEL_OPTIONS = [
    *CHANNEL_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 250),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


@dataclass(frozen=True)
class Target:
    """Where a remote model is, as its config says."""

    hosts: tuple[tuple[str, int], ...]
    model: str
    version: str = ""
    credentials: grpc.ChannelCredentials | None = None
    metadata: tuple[tuple[str, str], ...] = ()
    connect_secs: float = 60.0


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Endpoint:
    """One server's address, with its channel and its health.

    - `name` is the host and port in the config, which its certificate must match.
    - `problem` says why it cannot take requests, and is empty while it is ready.
    - `is_listed` is true while `name` still resolves to this address.
    """

    def __init__(self, address: str, name: str, target: Target) -> None:
        self.address = address
        self.name = name
        self.outstanding = 0
        self.last_turn = 0
        self.problem = "it has not answered yet"
        self.is_listed = True
        options = [*_CHANNEL_OPTIONS, ("grpc.default_authority", name)]
        self.channel = (
            grpc.aio.secure_channel(address, target.credentials, options)
            if target.credentials
            else grpc.aio.insecure_channel(address, options)
        )
        self.stub: Any = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)


class Endpoints:
    """The servers of one remote model. Tasks resolve each name, and poll each address's health."""

    def __init__(self, target: Target, on_down: Callable[[Endpoint], None]) -> None:
        self._target = target
        self._on_down = on_down
        self._known: dict[str, Endpoint] = {}
        self._unresolved: dict[str, str] = {}
        self._turns = 0
        self._changed = asyncio.Event()
        self._tasks = Tasks()
        for host, port in target.hosts:
            self._unresolved[host_and_port(host, port)] = "its name has not resolved yet"
            self._tasks.spawn(rerun_on_error(partial(self._keep_resolving, host, port)))

    def __len__(self) -> int:
        return sum(endpoint.is_listed for endpoint in self._known.values())

    def ready(self) -> list[Endpoint]:
        return [each for each in self._known.values() if each.is_listed and not each.problem]

    def pick(self, tried: Collection[Endpoint] = ()) -> Endpoint | None:
        """Choose the ready endpoint with the fewest outstanding requests. Equals take turns."""
        candidates = (endpoint for endpoint in self.ready() if endpoint not in tried)
        chosen = min(candidates, key=lambda each: (each.outstanding, each.last_turn), default=None)
        if chosen is not None:
            self._turns = chosen.last_turn = self._turns + 1
        return chosen

    def mark(self, endpoint: Endpoint, problem: str) -> None:
        """Set an endpoint's problem, or clear it with an empty one."""
        went_down = problem and not endpoint.problem
        endpoint.problem = problem
        self._changed.set()
        if went_down and endpoint.is_listed:
            self._on_down(endpoint)

    def problems(self) -> str:
        """Say, for a message, what is wrong with each name and address."""
        known = {each.address: each.problem for each in self._known.values() if each.problem}
        return "; ".join(f"{at}: {why}" for at, why in (self._unresolved | known).items())

    async def wait_ready(self, timeout_secs: float) -> Endpoint | None:
        """Pick an endpoint as soon as one is ready, or return None after the time-out."""
        try:
            async with asyncio.timeout(timeout_secs):
                while not self.ready():
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            return None
        return self.pick()

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _keep_resolving(self, host: str, port: int) -> None:
        name = host_and_port(host, port)
        while True:
            try:
                found = await resolve(host, port)
            except (OSError, UnicodeError) as error:  # Its earlier addresses may still serve.
                self._unresolved[name] = f"its name does not resolve ({error})"
            else:
                self._unresolved.pop(name, None)
                for address in found - self._known.keys():
                    endpoint = self._known[address] = Endpoint(address, name, self._target)
                    self._tasks.spawn(self._keep_checking(endpoint))
                for endpoint in self._known.values():
                    if endpoint.name == name:
                        endpoint.is_listed = endpoint.address in found
            await asyncio.sleep(_RESOLVE_SECS if self.ready() else _CHECK_SECS)

    async def _keep_checking(self, endpoint: Endpoint) -> None:
        try:
            while endpoint.is_listed or endpoint.outstanding:
                with reporting_exceptions():
                    self.mark(endpoint, await self._find_problem(endpoint))
                await asyncio.sleep(_CHECK_SECS / 4 if endpoint.problem else _CHECK_SECS)
        finally:
            del self._known[endpoint.address]
            endpoint.problem = "it has left its name's addresses"
            await endpoint.channel.close()

    async def _find_problem(self, endpoint: Endpoint) -> str:
        target = self._target
        request = service_pb2.ModelReadyRequest(name=target.model, version=target.version)
        metadata = (*target.metadata, (COLD_IS_READY, "true"))
        try:
            answer = await endpoint.stub.ModelReady(
                request, timeout=_CHECK_TIMEOUT_SECS, metadata=metadata
            )
        except grpc.aio.AioRpcError as error:
            return describe_failure(error)
        return "" if answer.ready else f"its model `{target.model}` is not ready"


async def resolve(host: str, port: int) -> set[str]:
    """Look up the addresses of a host, each with the port."""
    entries = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    # A server that has an address of each family would otherwise count as two.
    ipv4 = [entry for entry in entries if entry[0] == socket.AF_INET]
    return {host_and_port(str(entry[4][0]), port) for entry in ipv4 or entries}


def describe_failure(error: grpc.aio.AioRpcError) -> str:
    """Shorten gRPC's text for a failed connection, which repeats the address, to its cause."""
    details = error.details() or error.code().name
    return details.rpartition("last error: ")[2].removeprefix("UNKNOWN: ")[:300]

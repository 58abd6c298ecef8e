"""The servers behind a remote model: finds them, checks their health, and picks one."""

import asyncio
import socket
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from ...kserve import CHANNEL_OPTIONS
from ...tasks import Tasks, reporting_exceptions, rerun_on_error

_CHECK_SECS = 1.0
_CHECK_TIMEOUT_SECS = 6.0  # a model's own `is_ready` may take 5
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
    def __init__(self, address: str, name: str, target: Target) -> None:
        self.address = address
        self.name = name  # as the config has it, which is what its certificate must say
        self.outstanding = 0
        self.last_turn = 0
        self.problem = "it has not answered yet"  # empty while it is ready
        self.is_listed = True  # its name still resolves to it
        options = [*_CHANNEL_OPTIONS, ("grpc.default_authority", name)]
        self.channel = (
            grpc.aio.secure_channel(address, target.credentials, options)
            if target.credentials
            else grpc.aio.insecure_channel(address, options)
        )
        self.stub: Any = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)


class Endpoints:
    def __init__(self, target: Target, on_down: Callable[[Endpoint], None]) -> None:
        self._target = target
        self._on_down = on_down
        self._known: dict[str, Endpoint] = {}
        self._unresolved: dict[str, str] = {}
        self._turns = 0
        self._news = asyncio.Event()
        self._tasks = Tasks()
        for host, port in target.hosts:
            self._unresolved[host_and_port(host, port)] = "its name has not resolved yet"
            self._tasks.spawn(rerun_on_error(partial(self._follow_name, host, port)))

    def __len__(self) -> int:
        return sum(endpoint.is_listed for endpoint in self._known.values())

    def ready(self) -> list[Endpoint]:
        return [each for each in self._known.values() if each.is_listed and not each.problem]

    def pick(self, tried: Collection[Endpoint] = ()) -> Endpoint | None:
        """The one with the fewest outstanding requests. Equals take turns."""
        candidates = (endpoint for endpoint in self.ready() if endpoint not in tried)
        chosen = min(candidates, key=lambda each: (each.outstanding, each.last_turn), default=None)
        if chosen is not None:
            self._turns = chosen.last_turn = self._turns + 1
        return chosen

    def mark(self, endpoint: Endpoint, problem: str) -> None:
        went_down = problem and not endpoint.problem
        endpoint.problem = problem
        self._news.set()
        if went_down and endpoint.is_listed:
            self._on_down(endpoint)

    def problems(self) -> str:
        known = {each.address: each.problem for each in self._known.values() if each.problem}
        return "; ".join(f"{at}: {why}" for at, why in (self._unresolved | known).items())

    async def wait_ready(self, timeout_secs: float) -> Endpoint | None:
        try:
            async with asyncio.timeout(timeout_secs):
                while not self.ready():
                    self._news.clear()
                    await self._news.wait()
        except TimeoutError:
            return None
        return self.pick()

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _follow_name(self, host: str, port: int) -> None:
        name = host_and_port(host, port)
        while True:
            try:
                found = await resolve(host, port)
            except (OSError, UnicodeError) as error:  # the addresses that it had may still serve
                self._unresolved[name] = f"its name does not resolve ({error})"
            else:
                self._unresolved.pop(name, None)
                for address in found - self._known.keys():
                    endpoint = self._known[address] = Endpoint(address, name, self._target)
                    self._tasks.spawn(self._watch(endpoint))
                for endpoint in self._known.values():
                    if endpoint.name == name:
                        endpoint.is_listed = endpoint.address in found
            await asyncio.sleep(_RESOLVE_SECS if self.ready() else _CHECK_SECS)

    async def _watch(self, endpoint: Endpoint) -> None:
        try:
            while endpoint.is_listed or endpoint.outstanding:
                with reporting_exceptions():
                    self.mark(endpoint, await self._check(endpoint))
                await asyncio.sleep(_CHECK_SECS / 4 if endpoint.problem else _CHECK_SECS)
        finally:
            del self._known[endpoint.address]
            endpoint.problem = "it has left its name's addresses"
            await endpoint.channel.close()

    async def _check(self, endpoint: Endpoint) -> str:
        target = self._target
        request = service_pb2.ModelReadyRequest(name=target.model, version=target.version)
        try:
            answer = await endpoint.stub.ModelReady(
                request, timeout=_CHECK_TIMEOUT_SECS, metadata=target.metadata
            )
        except grpc.aio.AioRpcError as error:
            return describe_failure(error)
        return "" if answer.ready else f"its model `{target.model}` is not ready"


async def resolve(host: str, port: int) -> set[str]:
    entries = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    # A server that has an address of each family would otherwise count as two.
    ipv4 = [entry for entry in entries if entry[0] == socket.AF_INET]
    return {host_and_port(str(entry[4][0]), port) for entry in ipv4 or entries}


def describe_failure(error: grpc.aio.AioRpcError) -> str:
    """gRPC's text for a failed connection repeats the address, and ends with what matters."""
    details = error.details() or error.code().name
    return details.rpartition("last error: ")[2].removeprefix("UNKNOWN: ")[:300]

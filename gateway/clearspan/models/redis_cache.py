"""The response cache in Redis, which replicas share. When Redis fails, requests are misses."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import Any

import msgspec
from msgspec import Struct, msgpack
from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from clearspan_engines.findings.catalogue.remotes import CACHE_UNAVAILABLE
from clearspan_engines.findings.finding import Finding, name_list
from clearspan_engines.protocol.frames import Parameters, Response
from clearspan_engines.protocol.tensors import Shape, Tensor

from ..parse_values import count, port, positive
from ..tasks import Tasks

_SETTINGS = (
    "host",
    "port",
    "user",
    "password",
    "db",
    "connect_timeout",
    "pool_size",
    "wait_timeout",
)
_KEY_PREFIX = b"clearspan:cache:1:"
_EXPIRY_SECS = 24 * 3600
_BACK_OFF_SECS = 1.0
_MAX_UNSENT_BYTES = 64 << 20


class _CachedResponse(Struct, array_like=True):
    outputs: list[tuple[str, str, Shape, bytes]]
    parameters: Parameters | None


class RedisCache:
    """A `ResponseCache` in Redis. After a failure it leaves Redis alone for a second."""

    is_shared = True

    def __init__(self, given: dict[str, str], report: Callable[[Finding], None]) -> None:
        """Take the settings of Triton's Redis cache. Raises ValueError if one is wrong."""
        if unknown := given.keys() - set(_SETTINGS):  # Ignoring `tls_enabled` would be unsafe.
            raise ValueError(f"it takes {name_list(_SETTINGS)}, but not {name_list(unknown)}")
        if not given.get("host"):
            raise ValueError("add --cache-config redis,host=HOST")

        def read(key: str, parse: Callable[[str], int], default: int) -> int:
            try:
                return parse(given[key]) if key in given else default
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from None

        port_number = read("port", port, 6379)
        self._address = f"{given['host']}:{port_number}"
        self._timeout_secs = read("wait_timeout", positive, 1000) / 1000
        self._pool = BlockingConnectionPool(
            max_connections=read("pool_size", positive, 16),
            host=given["host"],
            port=port_number,
            db=read("db", count, 0),
            username=given.get("user"),
            password=given.get("password"),
            socket_connect_timeout=read("connect_timeout", count, 0) / 1000 or None,
            retry=Retry(NoBackoff(), 1),  # One retry replaces a connection that Redis closed.
        )
        self._redis = Redis(connection_pool=self._pool)
        self._report = report
        self._tasks = Tasks()
        self._back_off_until = 0.0
        self._unsent_bytes = 0

    def look_up(self, key: bytes, then: Callable[[Response | None], None]) -> None:
        async def get() -> None:
            then(_decode(await self._attempt(self._redis.get(_KEY_PREFIX + key))))

        if monotonic() < self._back_off_until:
            then(None)
        else:
            self._tasks.spawn(get())

    def put(self, key: bytes, response: Response) -> None:
        if monotonic() < self._back_off_until or self._unsent_bytes > _MAX_UNSENT_BYTES:
            return
        outputs = [(t.name, t.datatype, t.shape, t.data) for t in response.outputs or ()]
        data = msgpack.encode(_CachedResponse(outputs, response.parameters))
        self._unsent_bytes += len(data)

        async def store() -> None:
            await self._attempt(self._redis.set(_KEY_PREFIX + key, data, ex=_EXPIRY_SECS))
            self._unsent_bytes -= len(data)

        self._tasks.spawn(store())

    async def close(self) -> None:
        await self._tasks.wait()
        await self._pool.disconnect()

    async def _attempt(self, command: Awaitable[Any]) -> Any:
        """Run a command. If it fails or takes too long, report that and return None."""
        try:
            async with asyncio.timeout(self._timeout_secs):
                return await command
        except (RedisError, OSError) as error:
            self._back_off_until = monotonic() + _BACK_OFF_SECS
            why = str(error) or f"no answer within {self._timeout_secs:g} s"
            message = f"the response cache at {self._address} cannot be used: {why}"
            self._report(CACHE_UNAVAILABLE(message, "check Redis, and --cache-config"))
            # After a failover, the open connections lead to a replica or to nothing. New ones
            # look the name up again.
            with suppress(RedisError, OSError):
                await self._pool.disconnect(inuse_connections=False)
            return None


def _decode(data: bytes | None) -> Response | None:
    try:
        entry = msgpack.decode(data or b"", type=_CachedResponse)
    except msgspec.DecodeError:
        return None
    return Response(0, [Tensor(*output) for output in entry.outputs], parameters=entry.parameters)

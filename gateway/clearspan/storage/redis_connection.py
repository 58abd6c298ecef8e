"""A connection to the Redis that a fleet shares, through which Lua scripts are run."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.commands.core import Script
from redis.retry import Retry

from .blocks import StoreError

_TIMEOUT_SECS = 2
_BAD_URL = "it is not a Redis URL; a password's special characters must be percent-encoded"


class RedisConnection:
    """Connects on demand. Threads may share it, and none of its errors holds the password."""

    def __init__(self, url: str, timeout_secs: float = _TIMEOUT_SECS) -> None:
        """Raise `StoreError` if `url` is malformed."""
        try:
            parts = urlsplit(url)
            # A `/` or `#` in a password would make the host out of what comes before it.
            if parts.scheme != "unix" and "@" in parts.path + parts.fragment + parts.query:
                raise ValueError
            self._client = redis.Redis.from_url(
                url,
                protocol=2,
                socket_timeout=timeout_secs,
                socket_connect_timeout=timeout_secs,
                # One retry is needed, since a pooled connection may be older than a restart.
                retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
            )
        except (TypeError, ValueError):
            raise StoreError(_BAD_URL) from None
        self.address = parts.netloc.rpartition("@")[2] or parts.path
        self._passwords = [
            unquote(parts.password or ""),
            *parse_qs(parts.query).get("password", ()),
        ]
        self._scripts: dict[str, Script] = {}

    def run(
        self, script: str, keys: Sequence[str], arguments: Sequence[bytes | str | int | float]
    ) -> Any:
        """Run a script and return its reply, or raise `StoreError`. This blocks on the network.

        Each script's digest is remembered, so whatever varies belongs in `arguments`.
        """
        if script not in self._scripts:
            self._scripts[script] = self._client.register_script(script)
        try:
            return self._scripts[script](keys, arguments)
        except (redis.RedisError, OSError, TypeError, ValueError) as error:
            # After a failover, the open connections lead to a replica or to nothing. New ones
            # look the name up again.
            self._client.connection_pool.disconnect(inuse_connections=False)
            # A server that does not know a command quotes its arguments.
            message = str(error).partition(", with args")[0]
            for password in filter(None, self._passwords):
                message = message.replace(password, "***")
            raise StoreError(message) from None

    def close(self) -> None:
        self._client.close()

"""The sweep that applies a port's time limits, on real connections with no server."""

import asyncio

import pytest

from clearspan.settings import Settings
from clearspan.transport.http2.connection import Http2Connection
from clearspan.transport.http2.keepalive import KeepalivePolicy
from clearspan.transport.listener import Listener
from harness import TIMEOUT

LIMITS = Settings(half_sent_secs=0.02).connection_limits


class Faulty(Http2Connection):
    def drop_if_stuck(self, now, limit_secs):
        raise RuntimeError("a bug")


class Patient(Http2Connection):
    def drop_if_stuck(self, now, limit_secs):
        pass


class PortOf(Listener):
    def __init__(self, *kinds):
        super().__init__(LIMITS, None)
        self._kinds = iter(kinds)

    def _connect(self):
        def unexpected(*_):
            pytest.fail("no call is made")

        return next(self._kinds)(self.tracker, LIMITS, KeepalivePolicy(), unexpected, unexpected)


async def connect_until_closed(number):
    reader, writer = await asyncio.open_connection("127.0.0.1", number)
    assert await asyncio.wait_for(reader.read(), TIMEOUT) == b""
    writer.close()


def test_a_bug_in_one_connections_check_is_reported_and_the_sweep_goes_on():
    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        port = PortOf(Faulty, Http2Connection)
        number = await port.listen("127.0.0.1", 0)
        for _ in range(2):
            await connect_until_closed(number)
        port.drain()
        await port.close(0)

    errors = []
    asyncio.run(main())
    assert [str(context["exception"]) for context in errors] == ["a bug"]


def test_a_connection_that_is_entered_after_the_drain_began_is_closed_too():
    async def main():
        port = PortOf(Patient)
        number = await port.listen("127.0.0.1", 0)
        port.tracker.is_draining = True
        await connect_until_closed(number)
        port.drain()
        await port.close(0)

    asyncio.run(main())

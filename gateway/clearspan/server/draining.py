"""Lets the open requests of this process's listeners finish, and then closes their connections."""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic

from clearspan_engines.findings.catalogue.requests import SERVER_STOPPING
from clearspan_engines.findings.finding import Finding

from ..frontends.exchange import FrontendContext
from ..tasks import reporting_exceptions
from ..transport.listener import Listener


async def drain_listeners(
    context: FrontendContext, listeners: Sequence[Listener], is_hurried: Callable[[], bool]
) -> None:
    """Give requests --exit-timeout-secs, or less once `is_hurried`, and then fail the rest."""
    context.state.is_draining = True
    for listener in listeners:
        with reporting_exceptions():
            listener.drain()
    deadline = monotonic() + context.settings.exit_timeout_secs
    while context.exchanges and monotonic() < deadline and not is_hurried():
        await asyncio.sleep(0.02)
    for exchange in list(context.exchanges):
        with reporting_exceptions():
            exchange.end_early(stopped_too_soon())
    # An answer that is complete may still be on its way to a slow reader.
    grace_secs = 1 if is_hurried() else max(1, deadline - monotonic())
    with reporting_exceptions():
        await asyncio.gather(*(listener.close(grace_secs) for listener in listeners))


def stopped_too_soon() -> Finding:
    return SERVER_STOPPING(
        "the server stopped before the request was over",
        "send it again; --exit-timeout-secs sets how long requests get",
    )

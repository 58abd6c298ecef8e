"""The program of a front-end process. It ends when it has drained, or when the scheduler goes."""

import faulthandler
import os
import pickle
import signal
import socket
import sys
from functools import partial
from typing import Any

import uvloop

from clearspan_engines.protocol.events import LogLevel
from clearspan_engines.protocol.shared_memory import SharedMemory

from ...frontends.access import Access
from ...frontends.errors import ErrorFormat
from ...frontends.exchange import FrontendContext
from ...frontends.http.listener import HttpListener
from ...frontends.kserve_grpc.listener import GrpcServer
from ...frontends.offload import Offloader
from ...frontends.origins import OriginReader
from ...frontends.server_state import ServerState
from ...frontends.shared_memory import SharedMemoryRegion, SharedMemoryRegions
from ...tasks import Tasks
from ...tracing.recorder import internal_error
from ...transport.listener import Listener
from ..draining import drain_listeners
from ..exceptions import uncaught_exceptions_reported
from ..memory_tuning import tune_memory
from . import messages
from .core_client import CoreClient
from .counters import CounterTable, FrontendBudget, PortCounters
from .descriptors import receive_descriptor
from .lending import BlockBorrower
from .link import ProcessLink
from .mirror import MirroredDirectory
from .queries import QuestionAsker
from .setup import FrontendSetup


class _Frontend:
    def __init__(
        self, link: ProcessLink, descriptors: socket.socket, counters_descriptor: int, row: int
    ) -> None:
        self._link = link
        self._receive_descriptor = partial(receive_descriptor, descriptors)
        self._counters_descriptor, self._row = counters_descriptor, row
        self._listeners: dict[str, tuple[Listener, PortCounters]] = {}
        self._tasks = Tasks()
        self._drain_requests = 0
        link.handlers[messages.Configure] = self._on_configure

    def report_bug(self, error: BaseException) -> None:
        self._link.send(messages.ReportFinding(internal_error(error)))

    def log(self, level: LogLevel, event: str, **fields: Any) -> None:
        self._link.send(messages.FrontendLog(level, event, fields))

    def _on_configure(self, message: messages.Configure) -> None:
        try:
            self._assemble(pickle.loads(message.pickled))
        except Exception as error:  # A certificate may have gone since the server started.
            print(f"a front end cannot start: {error}", file=sys.stderr, flush=True)
            os._exit(1)
        tune_memory()
        self._link.send(messages.FrontendReady())

    def _assemble(self, setup: FrontendSetup) -> None:
        settings, link, directory = setup.settings, self._link, MirroredDirectory()
        table = CounterTable(self._counters_descriptor, 1 + settings.frontends, self._row)
        borrower = BlockBorrower(link, self._receive_descriptor)
        core = CoreClient(link, borrower, directory, settings.server_name)
        budget = FrontendBudget(settings, directory, table, directory.numbers)
        budget.on_room = core.note_room
        access = Access(settings, setup.names_by_key)
        context = self._context = FrontendContext(
            settings,
            core,
            ServerState(setup.ports),
            access,
            OriginReader(settings, access, other_secrets=[setup.debug_token]),
            budget,
            ErrorFormat(is_plain=settings.error_text == "plain"),
            SharedMemoryRegions(is_allowed=settings.allow_client_shm),
            Offloader(),
        )
        asker = QuestionAsker(link)
        listeners = {
            "http": HttpListener(context, asker.application, inference=True, tls=access.http_tls),
            "grpc": GrpcServer(context, asker.answer_method),
        }
        for port, listener in listeners.items():
            counters = listener.tracker.siblings = PortCounters(table, port)
            self._listeners[port] = listener, counters
        link.handlers |= {
            messages.ModelsChanged: directory.apply,
            messages.NewConnection: self._on_connection,
            messages.RegionAdded: self._on_region,
            messages.RegionRemoved: lambda message: context.regions.unregister(message.name),
            messages.Ping: lambda message: link.send(messages.Pong(message.number)),
            messages.Drain: self._on_drain,
        }

    def _on_connection(self, message: messages.NewConnection) -> None:
        self._tasks.spawn(self._serve(message.port, self._receive_descriptor()))

    async def _serve(self, port: str, descriptor: int | None) -> None:
        listener, counters = self._listeners[port]
        try:
            if descriptor is not None:
                await listener.adopt(descriptor)
        finally:
            counters.tell_received()

    def _on_region(self, message: messages.RegionAdded) -> None:
        if (descriptor := self._receive_descriptor()) is None:
            why = "the front end is out of file descriptors"
            self.log("warning", "region_not_shared", region=message.name, why=why)
            return
        place = message.name, message.key, message.offset, message.byte_size
        self._context.regions.add(SharedMemoryRegion(*place, descriptor))

    def _on_drain(self, message: messages.Drain) -> None:
        self._drain_requests += 1
        if self._drain_requests == 1:
            self._tasks.spawn(self._drain())

    async def _drain(self) -> None:
        listeners = [listener for listener, _ in self._listeners.values()]
        await drain_listeners(self._context, listeners, lambda: self._drain_requests > 1)
        self._link.close()


async def _run(row: int, messages_fd: int, descriptors_fd: int, memory: int, counters: int) -> None:
    link = ProcessLink(SharedMemory(memory, is_worker=True), messages.ToFrontend)
    frontend = _Frontend(link, socket.socket(fileno=descriptors_fd), counters, row)
    with uncaught_exceptions_reported(frontend.report_bug, frontend.log):
        await link.connect(socket.socket(fileno=messages_fd))
        await link.closed.wait()
    # Nothing here needs saving, and a thread that decodes a large body would delay a normal exit.
    os._exit(0)


if __name__ == "__main__":
    faulthandler.enable()
    # A service manager signals every process at once, but the scheduler decides when to drain.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    uvloop.run(_run(*map(int, sys.argv[1:])))

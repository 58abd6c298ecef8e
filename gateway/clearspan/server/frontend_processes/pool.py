"""The scheduler's front-end processes: it starts them, replaces them, and drains them."""

import asyncio
import os
import pickle
import signal
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from clearspan_engines.findings.catalogue.workers import FRONTEND_EXITED
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol import shared_memory

from ...core import LocalCore
from ...frontends.shared_memory import SharedMemoryRegion, SharedMemoryRegions
from ...repository.registry import Registry
from ...settings import Settings
from ...tasks import Tasks, rerun_on_error
from ...tracing.recorder import Recorder
from ...transport.listener import open_server
from ..draining import stopped_too_soon
from . import messages
from .acceptor import ConnectionDealer
from .core_server import CoreServer, SchedulerParts
from .counters import SCHEDULER_ROW, CounterTable, PortCounters, SharedBudget
from .mirror import MirrorSource
from .pings import STUCK_AFTER_CHECKS
from .process import FrontendProcess
from .queries import Answerer, QuestionServer
from .setup import FrontendSetup

_FIRST_RESTART_SECS = 0.1
_LONGEST_RESTART_SECS = 10.0
# A draining process gets this long beyond --exit-timeout-secs, and is then killed.
_EXIT_MARGIN_SECS = 5.0


class FrontendStartError(Exception):
    """A front-end process failed before the server had started."""


class FrontendPool:
    """Keeps --frontends processes running. Make it before the repository is first scanned."""

    def __init__(
        self,
        settings: Settings,
        core: LocalCore,
        recorder: Recorder,
        registry: Registry,
        regions: SharedMemoryRegions,
    ) -> None:
        self._settings, self._recorder, self._regions = settings, recorder, regions
        self._counters_descriptor = shared_memory.create_file()
        self._table = CounterTable(self._counters_descriptor, 1 + settings.frontends, SCHEDULER_ROW)
        self._mirror = MirrorSource(registry, self._send_models)
        self.budget = SharedBudget(settings, registry.entries, self._table, self._mirror.numbers)
        self._parts = SchedulerParts(core, recorder, self.budget, self._mirror)
        self._processes: dict[FrontendProcess, CoreServer] = {}
        self._answerers: dict[str, Answerer] = {}
        self._servers: list[tuple[asyncio.AbstractServer, ConnectionDealer]] = []
        self._tasks = Tasks()
        self._is_draining = False
        self._setup: asyncio.Future[bytes] = asyncio.Future()
        # The result is "" once all the processes are ready, or else says why one failed to start.
        self._all_ready: asyncio.Future[str] = asyncio.Future()
        self._configured: set[FrontendProcess] = set()
        regions.on_register, regions.on_unregister = self._send_region, self._remove_region

    def start(self) -> None:
        """Start the processes, which import their code and then wait for `configure`."""
        for row in range(1, 1 + self._settings.frontends):
            self._tasks.spawn(rerun_on_error(partial(self._keep_running, row)))

    async def listen(
        self, port: str, answerer: Answerer, address: str, number: int, *, reuse_port: bool
    ) -> int:
        """Accept connections on the "http" or "grpc" port. Returns its number. Raises OSError."""
        self._answerers[port] = partial(self._answer, answerer)
        counters = PortCounters(self._table, port)
        dealer = ConnectionDealer(port, counters, self._ready, self._recorder.report_alone)
        server = await open_server(
            dealer.protocol, address, number, reuse_port=reuse_port, both_families=port == "grpc"
        )
        self._servers.append((server, dealer))
        return int(server.sockets[0].getsockname()[1])

    async def configure(self, setup: FrontendSetup) -> None:
        """Let the processes begin, and wait until they have. Raises FrontendStartError."""
        self._setup.set_result(pickle.dumps(setup))
        for process in self._processes:
            self._configure(process)
        if problem := await asyncio.shield(self._all_ready):
            raise FrontendStartError(problem)

    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def open_requests(self) -> int:
        return sum(map(len, self._processes.values()))

    async def catch_up(self) -> None:
        """Wait for the end of each request that has been answered, so that it is on record."""
        for process, number in [(each, each.pings.ping()) for each in self._ready()]:
            await process.pings.wait_for(number)

    async def drain(self, is_hurried: Callable[[], bool]) -> None:
        """Stop accepting, and wait until the processes have finished their requests and exited."""
        self._is_draining = True
        for server, dealer in self._servers:
            server.close()
            dealer.close()
        for process in self._processes:
            if process.is_ready:
                process.link.send(messages.Drain())
            else:
                process.kill()
        deadline = monotonic() + self._settings.exit_timeout_secs + _EXIT_MARGIN_SECS
        while self._processes and monotonic() < deadline and not is_hurried():
            await asyncio.sleep(0.02)
        for process in self._processes:
            process.link.send(messages.Drain())
        deadline = min(deadline, monotonic() + _EXIT_MARGIN_SECS)
        while self._processes and monotonic() < deadline:
            await asyncio.sleep(0.02)
        await self._tasks.cancel()

    def _ready(self) -> list[FrontendProcess]:
        return [each for each in self._processes if each.is_ready and not each.link.closed.is_set()]

    async def _answer(self, answerer: Answerer, *arguments: Any) -> Any:
        """Answer a management request once every front end knows what it changed.

        A client that has loaded a model may send its next request to any of them.
        """
        try:
            return await answerer(*arguments)
        finally:
            self._mirror.publish()
            for process in self._ready():
                await process.wait_for_state()

    async def _keep_running(self, row: int) -> None:
        pause_secs = _FIRST_RESTART_SECS
        while not self._is_draining:
            started_at = monotonic()
            how = await self._run(row)
            if not self._all_ready.done():
                self._all_ready.set_result(f"front end {row} {how}; the log has its output")
                return
            if monotonic() - started_at > _LONGEST_RESTART_SECS:
                pause_secs = _FIRST_RESTART_SECS
            if not self._is_draining:
                # The finding is logged only once, so these lines are what shows a crash loop.
                log = self._recorder.log
                log.write(
                    "warning", "frontend_lost", frontend=row, how=how, restart_in_s=pause_secs
                )
            await asyncio.sleep(pause_secs)
            pause_secs = min(2 * pause_secs, _LONGEST_RESTART_SECS)

    async def _run(self, row: int) -> str:
        """Run one process until it exits, and return a phrase that says how it ended."""
        try:
            process = FrontendProcess(row, self._counters_descriptor, self._recorder.log)
        except OSError as error:  # The machine may be out of memory or descriptors for now.
            how = f"could not be started ({error.strerror or error})"
            self._recorder.report_alone(_exit_finding(row, how, 0))
            return how
        calls = CoreServer(process.link, process.lender, process.pings, self._parts)
        QuestionServer(process.link, self._answerers)
        process.link.handlers[messages.FrontendReady] = lambda _: self._on_ready(process)
        try:
            await process.connect()
            self._processes[process] = calls
            if self._setup.done():
                self._configure(process)
            await process.link.closed.wait()
        finally:
            self._configured.discard(process)
            if not process.link.closed.is_set():
                process.kill()
            status = await process.reap()
            self._processes.pop(process, None)
            how = _describe_exit(status, was_stuck=process.was_stuck)
            self._clean_up(calls, _exit_finding(row, how, len(calls)))
            self._table.clear_row(row, len(self._mirror.numbers))
            self.budget.resume_queues()
        return how

    def _clean_up(self, calls: CoreServer, exit_finding: Finding) -> None:
        if not self._is_draining and not len(calls):
            self._recorder.report_alone(exit_finding)
        calls.end_all(stopped_too_soon() if self._is_draining else exit_finding)

    def _configure(self, process: FrontendProcess) -> None:
        self._configured.add(process)
        process.link.send(messages.Configure(self._setup.result()))
        process.send_state(self._mirror.everything())
        for region in self._regions:
            _send_region(process, region)
        process.pings.ping()  # A process that hangs before it is ready must be replaced too.

    def _on_ready(self, process: FrontendProcess) -> None:
        process.is_ready = True
        for _, dealer in self._servers:
            dealer.deal_waiting()
        if len(self._ready()) == self._settings.frontends and not self._all_ready.done():
            self._all_ready.set_result("")

    def _send_models(self, message: messages.ModelsChanged) -> None:
        for process in self._configured:
            process.send_state(message)

    def _send_region(self, region: SharedMemoryRegion) -> None:
        for process in self._configured:
            _send_region(process, region)

    def _remove_region(self, name: str) -> None:
        for process in self._configured:
            process.send_state(messages.RegionRemoved(name))


def _send_region(process: FrontendProcess, region: SharedMemoryRegion) -> None:
    message = messages.RegionAdded(region.name, region.key, region.offset, region.byte_size)
    process.send_state(message, os.dup(region.descriptor))


def _describe_exit(status: int, *, was_stuck: bool) -> str:
    if was_stuck:
        return f"did not respond for {STUCK_AFTER_CHECKS} s, and was killed"
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"


def _exit_finding(row: int, how: str, open_requests: int) -> Finding:
    return FRONTEND_EXITED(
        f"front-end process {row} {how}, so its connections were lost",
        "it is being replaced; signal 9 usually means that the machine or container is out of "
        "memory, and otherwise see `frontend_output` in the log",
        frontend=row,
        failed_requests=open_requests,
    )

"""One front-end process, as the scheduler sees it: its start, its channels and its end."""

import asyncio
import os
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

from clearspan_engines.protocol import shared_memory
from clearspan_engines.protocol.frames import Frame

from ...settings import environment_without_secrets
from ...tasks import start_task
from ...tracing.log import Log
from ..child_output import read_output
from . import messages
from .descriptors import DescriptorSender
from .lending import BlockLender
from .link import ProcessLink
from .pings import PingTracker

# A process that has closed its link is about to exit, and gets this long to do so by itself.
_EXIT_SECS = 2.0
_POLL_SECS = 0.005


class FrontendProcess:
    """The process that has `row` in the shared counters."""

    def __init__(self, row: int, counters_descriptor: int, log: Log) -> None:
        """Start the process. Raises OSError. `connect` must follow."""
        self.row = row
        self.is_ready = self.was_stuck = False
        self.connections_sent: Counter[str] = Counter()
        self._log = log
        self._last_state_ping = 0
        with ExitStack() as theirs, ExitStack() as ours:

            def socket_pair(kind: socket.SocketKind) -> tuple[socket.socket, int]:
                near, far = socket.socketpair(type=kind)
                return ours.enter_context(near), theirs.enter_context(far).fileno()

            self._socket, their_link = socket_pair(socket.SOCK_STREAM)
            for_descriptors, their_descriptors = socket_pair(socket.SOCK_SEQPACKET)
            theirs.callback(os.close, memory_descriptor := shared_memory.create_file())
            memory = shared_memory.SharedMemory(
                memory_descriptor, is_worker=False, peer_is_frontend=True
            )
            passed = (their_link, their_descriptors, memory_descriptor, counters_descriptor)
            self._popen = subprocess.Popen(
                # -P keeps the working directory's modules from hiding ours.
                [sys.executable, "-P", "-m", f"{__package__}.main", *map(str, (row, *passed))],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=passed,
                env=environment_without_secrets() | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # A Ctrl-C is for the scheduler, which drains this process.
            )
            ours.pop_all()
        self.pid = self._popen.pid
        self.link = ProcessLink(memory, messages.ToScheduler)
        self.link.handlers[messages.FrontendLog] = self._on_log_line
        self.pings = PingTracker(self.link, self._kill_stuck)
        self._descriptors = DescriptorSender(for_descriptors)
        self.lender = BlockLender(self.link, self._descriptors.send)
        self._output = start_task(read_output(self._popen, self._on_output))

    async def connect(self) -> None:
        await self.link.connect(self._socket)

    def send_connection(self, port: str, descriptor: int) -> None:
        """Give the process a client's connection. This takes the descriptor over."""
        self.connections_sent[port] += 1
        self._descriptors.send(descriptor)
        self.link.send(messages.NewConnection(port))
        self.pings.ping()

    def send_state(self, message: Frame, descriptor: int | None = None) -> None:
        """Send a change that `wait_for_state` waits for. This takes the descriptor over."""
        if descriptor is not None:
            self._descriptors.send(descriptor)
        self.link.send(message)
        if self.is_ready:  # Until then it has no client, and may be too busy to answer.
            self._last_state_ping = self.pings.ping()

    async def wait_for_state(self) -> None:
        """Wait until the process has applied every change so far."""
        await self.pings.wait_for(self._last_state_ping)

    def kill(self) -> None:
        self._popen.kill()

    async def reap(self) -> int:
        """Make sure that the process has gone, and return its status: -N after signal N."""
        self.is_ready = False
        self.pings.close()
        self._descriptors.close()
        self.lender.close()
        overdue = asyncio.get_running_loop().call_later(_EXIT_SECS, self.kill)
        try:
            # Polling avoids `asyncio.to_thread`, whose threads may all be busy loading models.
            while (status := self._popen.poll()) is None:
                await asyncio.sleep(_POLL_SECS)
        finally:
            overdue.cancel()
            self.kill()
        await self._output
        return status

    def _kill_stuck(self) -> None:
        self.was_stuck = True
        self.kill()

    def _on_output(self, text: str) -> None:
        self._log.write("warning", "frontend_output", frontend=self.row, text=text)

    def _on_log_line(self, line: messages.FrontendLog) -> None:
        self._log.write(line.level, line.event, frontend=self.row, **line.fields)

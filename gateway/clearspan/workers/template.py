"""Gets new workers from the template, and replaces a template that has died, hung or aged.

`clearspan_engines/worker/template.py` is the other side. Forking only saves time and memory, so no
failure here fails a load: the caller then spawns the worker as a new interpreter.
"""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from time import monotonic

from clearspan_engines.protocol import forking

from ..tasks import Tasks
from ..tracing.log import Log
from .adoption import ForkedProcess, adopting_orphans
from .launcher import launch

_START_SECS = 20.0
_FORK_SECS = 3.0
_DYING_SECS = 1.0
_TRIES = 3
# After a new template has failed, workers are spawned for this long before another is tried.
_RETRY_SECS = 60.0
_MAX_OUTPUT_BYTES = 2000


class Template:
    """Forks workers, one at a time. Its process starts with the first request."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._process: _TemplateProcess | None = None
        self._turn = asyncio.Lock()
        self._tasks = Tasks()
        self._retry_at = 0.0

    async def fork(self) -> ForkedProcess | None:
        """Return a new worker, or None if the caller must spawn one."""
        await self._turn.acquire()
        # A fork that has begun is seen through even if the load is cancelled, or nobody would
        # reap its worker.
        forking_task = self._tasks.spawn(self._fork_or_give_up())
        forking_task.add_done_callback(lambda _: self._turn.release())
        try:
            return await asyncio.shield(forking_task)
        except asyncio.CancelledError:
            forking_task.add_done_callback(_discard_result)
            raise

    async def close(self) -> None:
        """End the template for good. The workers that it forked live on."""
        self._retry_at = float("inf")
        await self._tasks.cancel()
        await self._end_process()

    async def _fork_or_give_up(self) -> ForkedProcess | None:
        for _ in range(_TRIES):
            if self._process is None:
                await self._start_process()
            if self._process is None:
                return None
            try:
                return await self._process.fork()
            except OSError as error:
                why = str(error)
                self._log.write("info", "template_replaced", why=why)
                await self._end_process()
        self._give_up(why)
        return None

    async def _start_process(self) -> None:
        """Start a template, unless the last one was of no use. This runs within a turn."""
        if monotonic() < self._retry_at:
            return
        for _ in range(_TRIES):
            try:
                self._process = _TemplateProcess(lambda: self._tasks.spawn(self._replace_if_dead()))
                await self._process.wait_until_ready()
            except OSError as error:
                why, was_killed = str(error), self._process is not None and self._process.has_ended
                status = await self._end_process()
                if not (was_killed and status < 0):  # Another would only fail in the same way.
                    break
            else:
                return
        self._give_up(why)

    async def _replace_if_dead(self) -> None:
        """Have a new template warm before the next worker is needed."""
        async with self._turn:
            if self._process is not None and self._process.has_ended:
                self._log.write("info", "template_replaced", why=self._process.explain_end())
                await self._end_process()
                await self._start_process()

    async def _end_process(self) -> int:
        process, self._process = self._process, None
        return 0 if process is None else await process.end()

    def _give_up(self, why: str) -> None:
        self._retry_at = monotonic() + _RETRY_SECS
        hint = "workers start as new interpreters, which takes more time and memory"
        self._log.write("warning", "template_unusable", why=why, hint=hint)


class _TemplateProcess:
    """One process that serves as the template. Every failure is an OSError that says why."""

    def __init__(self, on_end: Callable[[], object]) -> None:
        """`on_end` is called if the process ends by itself, or someone else kills it."""
        self.has_ended = False
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._last_output = b""
        with ExitStack() as theirs, ExitStack() as ours:
            self._control, their_control = _socket_pair(ours, theirs)
            self._output, their_output = os.pipe()
            ours.callback(os.close, self._output)
            theirs.callback(os.close, their_output)
            their_lifeline, lifeline = os.pipe()
            ours.callback(os.close, lifeline)
            theirs.callback(os.close, their_lifeline)
            passed = (their_control.fileno(), their_lifeline)
            self._popen = launch(sys.executable, {}, "fork", their_output, passed)
            self._channels = ours.pop_all()
        os.set_blocking(self._output, False)
        self._loop.add_reader(self._output, self._read_output)

    async def wait_until_ready(self) -> None:
        await self._receive(self._control, _START_SECS)

    async def fork(self) -> ForkedProcess:
        with ExitStack() as ours, adopting_orphans():
            with ExitStack() as theirs:
                greeting, their_greeting = _socket_pair(ours, theirs)
                with suppress(ConnectionError):  # The read below explains a dead template.
                    socket.send_fds(self._control, [b"\0"], [their_greeting.fileno()])
            try:
                if await self._receive(self._control, _FORK_SECS) == forking.OUTDATED:
                    raise OSError("the installed packages have changed")
            except OSError:
                with suppress(OSError, ValueError):  # It may have forked before it failed.
                    ForkedProcess(int(greeting.recv(32)), greeting).discard()
                raise
            worker = ForkedProcess(int(await self._receive(greeting, _FORK_SECS)), greeting)
            ours.pop_all()
            return worker

    async def end(self) -> int:
        """Kill the process and close its channels. Return its status, negative for a signal."""
        self._loop.remove_reader(self._output)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._popen.pid, signal.SIGKILL)
        self._channels.close()
        deadline = monotonic() + _DYING_SECS
        while self._popen.poll() is None and monotonic() < deadline:
            await asyncio.sleep(0.005)
        return self._popen.returncode or 0

    async def _receive(self, source: socket.socket, timeout_secs: float) -> bytes:
        try:
            async with asyncio.timeout(timeout_secs):
                message = await self._loop.sock_recv(source, 32)
        except TimeoutError:
            raise OSError(f"the template gave no answer within {timeout_secs:g} s") from None
        except ConnectionError:
            message = b""
        if not message:
            self.has_ended = True
            raise OSError(self.explain_end())
        return message

    def _read_output(self) -> None:
        """Keep the end of what the template prints, which may say why it failed."""
        try:
            data = os.read(self._output, 1 << 16)
        except BlockingIOError:
            return
        self._last_output = (self._last_output + data)[-_MAX_OUTPUT_BYTES:]
        if not data:
            self._loop.remove_reader(self._output)
            self.has_ended = True
            self._on_end()

    def explain_end(self) -> str:
        self._read_output()
        last_line = self._last_output.decode(errors="replace").strip().rpartition("\n")[2]
        return f"the template ended: {last_line}" if last_line else "the template ended"


def _socket_pair(ours: ExitStack, theirs: ExitStack) -> tuple[socket.socket, socket.socket]:
    near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
    near.setblocking(False)
    return ours.enter_context(near), theirs.enter_context(far)


def _discard_result(task: asyncio.Task[ForkedProcess | None]) -> None:
    if not task.cancelled() and task.exception() is None and (worker := task.result()):
        worker.discard()

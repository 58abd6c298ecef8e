"""Instances that are threads of one process, so that they can share a model's weights.

Each instance still has its own `Worker`, sockets and shared memory, so the pool, the schedulers and
the traces treat it like any other. Only its life differs. It starts by passing its channels to the
process, which the first instance starts. It stops by closing them, and the last one to stop ends
the process.

A thread cannot be killed, so a crash or a hang of one instance ends them all. The one to blame
reports that as a worker of its own would. The others are *bystanders*: they report nothing, and
the requests that they had begun run again. The pool then restarts each, and they meet in a new
process.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from clearspan_engines.protocol.frames import NEW_THREAD, WorkerFrame

from ..tasks import reporting_exceptions, start_task
from .connection import WorkerConnection
from .crashes import FATAL_MARKER, MAX_DUMP_CHARS, crashed_thread
from .environment import Interpreter
from .process import WorkerProcess
from .worker import Worker

_LAST_FRAMES_SECS = 0.5


class ThreadGroup:
    """The instances of one version on one device. It keeps a process running for them."""

    def __init__(self) -> None:
        self._process: SharedProcess | None = None
        self._starting = asyncio.Lock()

    def connect(self, worker: Worker) -> InstanceThread:
        return InstanceThread(self, worker)

    async def join(
        self, thread: InstanceThread, interpreter: Interpreter, descriptors: Sequence[int]
    ) -> SharedProcess:
        """Pass an instance's channels to the process, which may first have to start."""
        async with self._starting:
            if self._process is None or self._process.is_ending:
                self._process = SharedProcess()
                await self._process.start(interpreter)
            self._process.add(thread, descriptors)
            return self._process


class SharedProcess:
    """One process of a `ThreadGroup`. It tells its instances what becomes of the process."""

    def __init__(self) -> None:
        self.process = WorkerProcess(self)
        self.is_ending = False
        self._threads: list[InstanceThread] = []
        self._killed_for: InstanceThread | None = None
        self._crash_dump = ""

    async def start(self, interpreter: Interpreter) -> None:
        try:
            await self.process.start(interpreter)
        except BaseException:
            self.kill(None)
            raise

    def add(self, thread: InstanceThread, descriptors: Sequence[int]) -> None:
        """Have the process start a thread on these channels. Raises OSError."""
        try:
            self.process.send_descriptors(NEW_THREAD, descriptors)
        except OSError as error:
            # A death that has yet to be reported will reach this instance too, with its cause.
            if self.is_ending or not isinstance(error, ConnectionError):
                if not self._threads:
                    self.kill(None)
                raise
        self._threads.append(thread)

    def remove(self, thread: InstanceThread) -> None:
        """Let go of an instance that is being stopped. The last one waits for the process's end."""
        if self._threads == [thread]:
            self.kill(thread)
        elif not self.is_ending:
            self._threads.remove(thread)
            thread.close()
            thread.worker.on_exit(0)

    def kill(self, culprit: InstanceThread | None) -> None:
        if not self.is_ending:
            self.is_ending, self._killed_for = True, culprit
        self.process.kill()

    def on_frames(self, frames: list[WorkerFrame]) -> None:
        """Do nothing, since every frame comes on the socket of an instance."""

    def on_output(self, text: str) -> None:
        # The log names only the model, so one line is enough. Any instance may have to explain a
        # crash with it.
        for index, thread in enumerate(self._threads):
            (thread.worker.keep_output if index else thread.worker.on_output)(text)

    def on_dump(self, text: str) -> None:
        """Pass on the stacks of a freeze. Those of a crash wait until its culprit is known."""
        if self._crash_dump or FATAL_MARKER in text:
            self._crash_dump = (self._crash_dump + text)[:MAX_DUMP_CHARS]
        else:
            for thread in self._suspects():
                thread.worker.on_dump(text)

    def on_garbled(self, problem: str) -> None:
        for thread in self._threads[:1]:
            thread.worker.on_garbled(problem)

    def on_exit(self, status: int) -> None:
        self.is_ending = True
        self._announcing = start_task(self._announce_exit(status))

    async def _announce_exit(self, status: int) -> None:
        """Read the instances' last frames, and then report all their exits in one turn."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_FRAMES_SECS):
                for thread in self._threads:
                    await thread.socket_closed.wait()
        culprits, threads, self._threads = self._culprits(), self._threads, []
        for thread in threads:
            thread.worker.counts_its_loss = thread is culprits[0]
            with reporting_exceptions():
                thread.close()
        for thread in culprits:
            with reporting_exceptions():
                thread.worker.on_dump(self._crash_dump)
                thread.worker.on_exit(status)
        for thread in threads:
            if thread not in culprits:
                with reporting_exceptions():
                    thread.worker.on_exit(status, culprit=culprits[0].worker)

    def _culprits(self) -> list[InstanceThread]:
        """Find the instance that ended the process, or else all those that may have."""
        ident = crashed_thread(self._crash_dump)
        # The dump comes first, since any instance may kill a crashed process that is slow to exit.
        named = [t for t in self._threads if t.worker.thread and t.worker.thread.ident == ident]
        return named or ([self._killed_for] if self._killed_for else self._suspects())

    def _suspects(self) -> list[InstanceThread]:
        """List the instances that run requests, or else those that load, or else the first one.

        Once one instance serves, the others' loads only repeat what has already worked.
        """
        loading = [thread for thread in self._threads if thread.worker.load_stage]
        serving = [t for t in self._threads if t.worker.instance.batches and t not in loading]
        return serving or loading or self._threads[:1]


class InstanceThread(WorkerConnection):
    """An instance that is a thread of its group's process."""

    def __init__(self, group: ThreadGroup, worker: Worker) -> None:
        super().__init__(worker)
        self.worker = worker
        self._group = group
        self._process: SharedProcess | None = None

    async def start(self, interpreter: Interpreter) -> None:
        """Make the instance's channels, and have the group's process serve them. Raises OSError."""
        with ExitStack() as theirs, ExitStack() as on_failure:
            channels = self._open_channels(on_failure, theirs)
            await self._connect()
            self._process = await self._group.join(self, interpreter, channels)
            on_failure.pop_all()
        self.pid = self._process.process.pid

    def kill(self) -> None:
        """Leave the process if this instance is only being stopped, and otherwise kill it."""
        if self._process is None:
            return
        if self.worker.is_stopping:
            self._process.remove(self)
        else:
            self._process.kill(self)

    def close(self) -> None:
        """Close the channels. A thread that is still alive ends when it next reads or writes."""
        self._process = None
        self._close_channels()
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.worker.is_stopping:  # The thread has ended, and there is no process to reap.
            self.kill()

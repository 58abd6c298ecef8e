"""The process-wide changes that embedded workers share. The last one to leave undoes them."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..python.pb_utils import _state
from ..worker.context import WorkerContext
from ..worker.instrument.hooks import install_hooks, remove_hooks
from ..worker.threads import embedded_worker
from .imports import ImportScope


class HostProcess:
    """Knows the workers in this process, and which one's modules are in place."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._scopes: dict[WorkerContext, ImportScope] = {}
        self._active: WorkerContext | None = None
        self._patches = ExitStack()

    def add(self, worker: WorkerContext) -> None:
        """Take in a worker that is about to load. Its modules stay in place until `loaded`."""
        load = worker.reporter.load
        with self._lock:
            self._switch_to(None)
            scope = ImportScope(Path(load.directory), load.version)
            if not self._scopes:
                install_hooks(embedded_worker.get)
                self._patches.callback(remove_hooks)
                self._patches.enter_context(_ignoring_signal_handlers())
            self._scopes[worker] = scope
            self._switch_to(worker)

    def loaded(self, worker: WorkerContext) -> None:
        with self._lock:
            if scope := self._scopes.get(worker):
                self._switch_to(None)  # This sorts out what the load has added.
                scope.is_loading = False
                self._switch_to(worker)

    def activate(self, worker: WorkerContext) -> None:
        """Put a worker's modules in place, unless that would break another's import."""
        with self._lock:
            scopes = self._scopes
            if worker in scopes and not any(scope.is_loading for scope in scopes.values()):
                self._switch_to(worker)

    def remove(self, worker: WorkerContext) -> None:
        with self._lock:
            if self._active is worker:
                others = [other for other in self._scopes if other is not worker]
                self._switch_to(others[-1] if others else None)
            if scope := self._scopes.pop(worker, None):
                scope.forget_files()
            if not self._scopes:
                self._patches.close()

    def _switch_to(self, worker: WorkerContext | None) -> None:
        if worker is not self._active:
            if self._active is not None:
                self._scopes[self._active].leave()
            self._active = _state.last_embedded = worker
            if worker is not None:
                self._scopes[worker].enter()


HOST = HostProcess()


@contextmanager
def _ignoring_signal_handlers() -> Iterator[None]:
    """Let a model set a handler to no effect. Off the main thread, Python would raise."""
    set_handler = signal.signal

    def set_unless_embedded(signalnum: int, handler: Any) -> Any:
        if embedded_worker.get() and threading.current_thread() is not threading.main_thread():
            return signal.getsignal(signalnum)
        return set_handler(signalnum, handler)

    signal.signal = set_unless_embedded
    try:
        yield
    finally:
        signal.signal = set_handler


class EnvironmentChanges:
    """The variables and the working directory that a model sets while it loads."""

    def __init__(self) -> None:
        self._variables, self._directory = dict(os.environ), _working_directory()

    def find(self) -> Callable[[], None]:
        """Return a function that undoes what has changed since this object was made."""
        before, after, directory = self._variables, dict(os.environ), _working_directory()

        def undo() -> None:
            for name in {name for name, _ in before.items() ^ after.items()}:
                if os.environ.get(name) != after.get(name):  # The host has set it since.
                    continue
                if name in before:
                    os.environ[name] = before[name]
                else:
                    del os.environ[name]
            if self._directory and self._directory != directory == _working_directory():
                with suppress(OSError):
                    os.chdir(self._directory)

        return undo


def _working_directory() -> Path | None:
    try:
        return Path.cwd()
    except OSError:  # It has been deleted.
        return None

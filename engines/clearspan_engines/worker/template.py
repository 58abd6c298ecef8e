"""The template: a process that has imported numpy and the worker, and forks each new worker.

Its forks share those imports' memory, and spend no time on them. It never runs a model or an
engine's library, so it has no thread, CUDA context or descriptor that a fork could inherit.

For each worker, the gateway sends one end of a new socket, the *greeting* socket. The template
forks twice and lets the middle process exit, so that the gateway adopts the worker as its own
child (see `clearspan/workers/adoption.py`). The worker sends its id on the greeting socket, and
gets its descriptors there. So the template never holds them, and its death harms no worker.
"""

import gc
import os
import site
import socket
import sys
import threading
import warnings
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from time import sleep

from ..protocol import forking
from .openblas import find_pool_starters

# These need only numpy and msgspec. The other engines import libraries that may start CUDA.
_SHARED_MODULES = ("clearspan_engines.worker.main", "clearspan_engines.python.engine")
_PROCESS_NAME = Path("/proc/self/comm")


def serve_forks(control_fd: int, lifeline_fd: int) -> list[int]:
    """Fork a worker for each request. This returns only in a worker, with its descriptors."""
    installed = _installation()
    _warm_up()
    if hazard := _fork_hazard({0, 1, 2, control_fd, lifeline_fd}):
        suspects = "a sitecustomize.py or a .pth file"
        print(f"{hazard} while Python started, perhaps by {suspects}", file=sys.stderr, flush=True)
        os._exit(1)  # Python's own exit would wait for that thread.
    pool_starters = find_pool_starters()
    usual_name = _rename(forking.TEMPLATE_NAME)
    with socket.socket(fileno=control_fd) as control:
        control.send(forking.READY)
        while True:
            _, received, _, _ = socket.recv_fds(control, 1, 1)
            if not received:
                os._exit(0)
            if _installation() != installed:
                control.send(forking.OUTDATED)
                os._exit(0)
            if _fork_orphan():
                break
            os.close(received[0])
            control.send(forking.FORKED)
    os.close(lifeline_fd)
    _rename(usual_name)
    _refresh_inherited_state()
    descriptors = _greet_gateway(received[0])
    for start_pool in pool_starters:
        start_pool()
    return descriptors


def _warm_up() -> None:
    """Import the shared modules, and keep the collector from ever writing to their pages."""
    gc.disable()  # A collection would leave holes in those pages, which each fork would fill.
    for name in _SHARED_MODULES:
        import_module(name)
    gc.freeze()
    gc.enable()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()


def _installation() -> list[int | None]:
    """Return a value that changes when a package is installed or removed."""
    changed_ns: list[int | None] = []
    for folder in (*sys.path, site.getusersitepackages()):
        try:
            changed_ns.append(Path(folder).stat().st_mtime_ns)
        except OSError:
            changed_ns.append(None)
    return changed_ns


def _fork_hazard(own_descriptors: set[int]) -> str:
    """Say what this process holds that a fork would lose or share, or return ""."""
    if b"/libcuda." in Path("/proc/self/maps").read_bytes():
        return "CUDA was loaded"
    # The listing has a descriptor of its own, which no longer exists when it is tested.
    links = list(Path("/proc/self/fd").iterdir())
    if any(link.is_symlink() and int(link.name) not in own_descriptors for link in links):
        return "a file was opened"
    if threading.active_count() > 1 or _keeps_native_threads():
        return "a thread was started"
    return ""


def _keeps_native_threads() -> bool:
    """Fork once, and say whether other threads remain. OpenBLAS's end, and start again on use."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of those very threads.
        if not (child := os.fork()):
            os._exit(0)
    _reap(child)
    for _ in range(100):  # A thread is still listed for a moment after it has been joined.
        if len(list(Path("/proc/self/task").iterdir())) == 1:
            return False
        sleep(0.005)
    return True


def _fork_orphan() -> bool:
    """Fork a process that has no parent here. Return True in it, and False once it is orphaned."""
    if middle := os.fork():
        _reap(middle)
        return False
    with suppress(OSError):  # The gateway notices a failure, as the greeting socket closes.
        if not os.fork():
            return True
    os._exit(0)


def _reap(child: int) -> None:
    with suppress(ChildProcessError):  # SIGCHLD is ignored, so the kernel has reaped it.
        os.waitpid(child, 0)


def _rename(name: str) -> str:
    """Set the name that `ps` and `top` show for this process, and return the one that it had."""
    with suppress(OSError):
        before = _PROCESS_NAME.read_text().rstrip("\n")
        _PROCESS_NAME.write_text(name)
        return before
    return name


def _refresh_inherited_state() -> None:
    """Give a fork its own numpy seed and thread id. Python reseeds `random` by itself."""
    if numpy_random := sys.modules.get("numpy.random"):  # numpy 2 imports it only on first use.
        numpy_random.seed()
    # Older Pythons leave the parent's thread id here, and the profiler reads clocks by that id.
    vars(threading.main_thread())["_native_id"] = threading.get_native_id()


def _greet_gateway(greeting_fd: int) -> list[int]:
    """Start a session, send the gateway this pid, and receive the worker's descriptors."""
    os.setsid()
    received: list[int] = []
    with socket.socket(fileno=greeting_fd) as greeting, suppress(OSError):
        greeting.send(b"%d" % os.getpid())
        _, received, _, _ = socket.recv_fds(greeting, 1, forking.MAX_DESCRIPTORS)
    if not received:  # The gateway no longer wants this worker.
        os._exit(0)
    output, *descriptors = received
    for standard in (1, 2):
        os.dup2(output, standard)
    os.close(output)
    return descriptors

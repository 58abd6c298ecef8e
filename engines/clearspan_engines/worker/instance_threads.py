"""A worker whose instances are threads, so that they can share a model's weights.

The main thread runs no model. It waits for the gateway to pass it an instance's sockets and shared
memory, and starts a thread for them. That thread then does all that a worker's main thread does,
with a side thread and a watchdog of its own, so each instance has its own batches, findings and
traces. The instances meet only in their `SharedObjects`.
"""

import os
import socket
import threading
import traceback
from collections.abc import Callable
from functools import partial

from ..protocol import frames
from .instrument.hooks import install_hooks
from .instrument.printed_output import route_output
from .link import Link
from .reporter import Reporter
from .shared_objects import SharedObjects
from .threads import embedded_worker, start_own_thread

# This serves one instance on the calling thread, from its Load frame until it stops.
ServeInstance = Callable[[Link, SharedObjects], None]

_DESCRIPTORS_PER_INSTANCE = 4


def is_asked_for_threads(work: socket.socket) -> bool:
    """Wait for the gateway's first message, and say whether it passes an instance's channels."""
    return work.recv(len(frames.NEW_THREAD), socket.MSG_PEEK) == frames.NEW_THREAD


def host_instances(work: socket.socket, serve: ServeInstance) -> None:
    """Start a thread for each instance that the gateway passes, until the gateway has gone."""
    install_hooks(embedded_worker.get)
    route_output(_own_reporter)
    shared = SharedObjects()
    while True:
        size = len(frames.NEW_THREAD)
        message, descriptors, _, _ = socket.recv_fds(work, size, _DESCRIPTORS_PER_INSTANCE)
        if not message:
            return
        if len(descriptors) < _DESCRIPTORS_PER_INSTANCE:
            raise OSError("the worker has too many open files to take another instance")
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        run = partial(_run_instance, Link(*descriptors), shared, serve)
        start_own_thread("instance", run, traceback.print_exception)


def _run_instance(link: Link, shared: SharedObjects, serve: ServeInstance) -> None:
    try:
        link.send(frames.ThreadStarted(threading.get_ident(), threading.get_native_id()))
        serve(link, shared)
        link.flush()
    except ConnectionError:  # The gateway has given this instance up, and the others go on.
        pass
    finally:
        link.hang_up()


def _own_reporter() -> Reporter | None:
    context = embedded_worker.get()
    return context.reporter if context else None

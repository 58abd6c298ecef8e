"""Triton's API is made of module-level names, so they reach their worker through this global."""

from ...sdk import WorkerContext, embedded_worker

worker: WorkerContext
# This serves the threads that no embedded worker has started, such as those of native code.
last_embedded: WorkerContext | None = None


def __getattr__(name: str) -> WorkerContext:
    """Find `worker` in a process that embeds its workers, where that global is never set."""
    if name == "worker" and (found := embedded_worker.get() or last_embedded):
        return found
    raise AttributeError("this part of triton_python_backend_utils needs a model that is loaded")

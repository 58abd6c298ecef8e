"""Triton's API is made of module-level names, so they reach their worker through this global."""

from ...sdk import WorkerContext

worker: WorkerContext

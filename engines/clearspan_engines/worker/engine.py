"""The interface of an engine."""

from collections.abc import Awaitable
from importlib import import_module
from pathlib import Path
from typing import Any

from ..protocol.queries import EngineFamily
from .context import WorkerContext
from .state import WorkerCall


class Engine:
    """Runs one instance of one model. `sdk/__init__.py` says how to write one.

    The constructor imports or opens the model, and may raise Fault to fail the load in its own
    words. `where` is the model's file as findings show it.
    """

    # Stacks are sampled only if this is set, since otherwise no line of the model's can be named.
    runs_models_code = False

    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self.state = context.state
        self.reporter = context.reporter
        self.responder = context.responder
        self.load = load = context.reporter.load
        self.model_file = Path(load.directory, load.version, load.config["default_model_filename"])
        self.where = self.reporter.places.show_file(self.model_file)

    def complete_config(self, config: dict[str, Any]) -> dict[str, Any] | None:
        """Return the config with what the model knows about itself, or None to leave it alone."""
        return None

    def initialize(self, config: dict[str, Any]) -> None:
        """Set the model up under its final config. `state.signature` is now valid."""

    def execute(self, calls: list[WorkerCall]) -> Awaitable[None] | None:
        """Answer each call, or pass whatever will answer it to `context.failures.watch_sender`.

        An awaitable that is returned runs on the worker's event loop. An exception fails the calls
        that are still open.
        """
        raise NotImplementedError

    def has_readiness_check(self) -> bool:
        """Return whether the gateway should ask `is_ready`."""
        return False

    def is_ready(self) -> bool:
        """Return whether the model can serve. This runs on a thread of its own."""
        return True

    def collect_metrics(self) -> list[EngineFamily]:
        """Return the metrics that the library counts itself. This runs on a thread of its own."""
        return []

    def finalize(self) -> None:
        """Release what the model holds, just before the process exits."""


def open_engine(context: WorkerContext) -> Engine:
    """Make the model's engine, by calling `create` in `clearspan_engines.NAME.engine`."""
    with context.state.shared.opening:
        module = import_module(f"clearspan_engines.{context.reporter.load.engine}.engine")
        engine: Engine = module.create(context)
    return engine

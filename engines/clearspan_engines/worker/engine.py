"""The interface of an engine."""

from collections.abc import Awaitable
from importlib import import_module
from pathlib import Path
from typing import Any

from .context import WorkerContext
from .state import WorkerCall


class Engine:
    """Runs one instance of one model.

    Making it imports or opens the model. It may raise Fault to give a load error in its own words.
    """

    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self.state = context.state
        self.reporter = context.reporter
        self.responder = context.responder
        self.load = load = context.reporter.load
        self.model_file = Path(load.directory, load.version, load.config["default_model_filename"])
        self.where = self.reporter.places.show_file(self.model_file)

    def complete_config(self, config: dict[str, Any]) -> dict[str, Any] | None:
        """The config with what the model knows about itself, if it knows anything."""
        return None

    def initialize(self, config: dict[str, Any]) -> None:
        pass

    def execute(self, calls: list[WorkerCall]) -> Awaitable[None] | None:
        """Answer each call, or `watch` the object through which it will be answered.

        What is returned runs on the worker's event loop. An exception fails the open calls.
        """
        raise NotImplementedError

    def has_readiness_check(self) -> bool:
        return False

    def is_ready(self) -> bool:
        return True

    def finalize(self) -> None:
        pass


def open_engine(context: WorkerContext) -> Engine:
    """Make the model's engine, by calling `create` in `clearspan_engines.NAME.engine`."""
    module = import_module(f"clearspan_engines.{context.reporter.load.engine}.engine")
    engine: Engine = module.create(context)
    return engine

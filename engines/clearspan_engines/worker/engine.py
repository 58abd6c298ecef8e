"""The interface of an engine."""

from collections.abc import Awaitable
from importlib import import_module
from pathlib import Path
from typing import Any

from .calls import Call
from .context import Desk


class Engine:
    """Runs one instance of one model.

    Making it imports or opens the model. It may raise Fault to give a load error in its own words.
    """

    def __init__(self, desk: Desk) -> None:
        self.desk = desk
        load = desk.load
        self.model_file = Path(load.directory, load.version, load.config["default_model_filename"])
        self.where = desk.places.show_file(self.model_file)

    def complete_config(self, config: dict[str, Any]) -> dict[str, Any] | None:
        """The config with what the model knows about itself, if it knows anything."""
        return None

    def initialize(self, config: dict[str, Any]) -> None:
        pass

    def execute(self, calls: list[Call]) -> Awaitable[None] | None:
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


def open_engine(desk: Desk) -> Engine:
    """Each engine is the function `create` of `clearspan_engines.NAME.engine`."""
    engine: Engine = import_module(f"clearspan_engines.{desk.load.engine}.engine").create(desk)
    return engine

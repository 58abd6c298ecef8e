"""Imports an engine's library, or says how to install it."""

import shlex
import sys
from importlib import import_module
from typing import Any

from ..findings.catalogue.workers import LOAD_FAILED
from ..findings.finding import Fault
from ..worker.reporter import Reporter


def import_extra(reporter: Reporter, module: str, extra: str) -> Any:
    """Import a library. If it is absent, raise a Fault that names the extra to install."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        command = install_command(extra)
        # The command is in the message too, since that is all that a load's client sees.
        message = (
            f"model `{reporter.model}` failed to load: it needs `{module}`, which is not installed "
            f"(in clearspan's checkout, run `{command}`)"
        )
        hint = f"install the `{extra}` extra, then load the model again"
        raise Fault(reporter.finding(LOAD_FAILED, message, hint, extra=extra)) from None


def install_command(extra: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", f".[{extra}]"])

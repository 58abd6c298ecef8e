"""Lets a spawned process import its model's code. The worker itself has the module already."""

import runpy
import sys
from importlib import import_module
from pathlib import Path

if "clearspan_engines" not in sys.modules:  # The model's own Python may not have it installed.
    runpy.run_path(str(Path(__file__).parents[2] / "worker" / "launch.py"))["borrow_packages"]()
sys.modules[__name__] = import_module("clearspan_engines.python.pb_utils")

"""A worker's entry point. It is run by path, under this interpreter or the model's own.

Usage: launch.py spawn MSGSPEC_FOLDER WORK_FD SIDE_FD LOAN_FD MEMORY_FD DUMP_FD LIFELINE_FD
       launch.py fork MSGSPEC_FOLDER CONTROL_FD LIFELINE_FD

The first is a worker. The second is the template (`template.py`), each of whose forks is a worker.
"""

import fcntl
import importlib.util
import os
import signal
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent
# This is an environment variable, so that the model's child processes inherit it.
_MSGSPEC_FOLDER = "_CLEARSPAN_MSGSPEC"


def _die_with_gateway(lifeline: int) -> None:
    """Have the kernel kill this process group when the gateway's end of the pipe closes.

    That takes the model's children too, and works while the model holds the GIL.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _outlast_stop_signals() -> None:
    """Ignore SIGTERM and SIGINT, since the gateway drains first and then says when to stop.

    The model's child processes can still be stopped by them.
    """
    stop_signals = (signal.SIGTERM, signal.SIGINT)
    for number in stop_signals:
        signal.signal(number, lambda *_: None)  # SIG_IGN would be inherited through exec.

    def restore() -> None:
        for number in stop_signals:
            signal.signal(number, signal.SIG_DFL)

    os.register_at_fork(after_in_child=restore)


def _tie_to_gateway(lifeline: int) -> None:
    _die_with_gateway(lifeline)
    _outlast_stop_signals()


def _import_package(folder: Path) -> None:
    """Import one package of the gateway's install, and expose none of the others beside it."""
    spec = importlib.util.spec_from_file_location(folder.name, folder / "__init__.py")
    if spec is None or spec.loader is None:
        raise ImportError(f"no package in {folder}")
    sys.modules[folder.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def borrow_packages() -> None:
    """Make clearspan_engines and msgspec importable under a model's own Python."""
    folder = os.environ.get(_MSGSPEC_FOLDER)
    if folder and importlib.util.find_spec("msgspec") is None:
        _import_package(Path(folder))
    _import_package(_HERE.parent)


def _launch() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _HERE]
    mode, os.environ[_MSGSPEC_FOLDER], *numbers = sys.argv[1:]
    del sys.argv[1:]  # A model's libraries may parse the arguments.
    descriptors = [int(number) for number in numbers]
    _tie_to_gateway(lifeline=descriptors[-1])
    borrow_packages()
    if mode == "fork":
        from clearspan_engines.worker.template import serve_forks

        descriptors = serve_forks(*descriptors)
        _tie_to_gateway(lifeline=descriptors[-1])  # A fork inherits neither tie.
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)

    from clearspan_engines.worker.main import run

    run(*descriptors[:-1])


if __name__ == "__main__":
    _launch()

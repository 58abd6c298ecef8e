"""The settings that the demo's server runs with."""

import os
import socket
from pathlib import Path

from ..settings import Settings
from .client import CLIENT_HEADER, HOST

MODELS = Path(__file__).parent / "models"


def demo_settings(
    deployable: Path,
    state_dir: Path,
    http_port: int | None,
    grpc_port: int | None,
    metrics_port: int | None,
    ui_port: int | None,
    *,
    ui: bool,
) -> Settings:
    """Make the settings. For a port that is None, use the default if it is free, or else any."""
    return Settings(
        model_repository=(MODELS, deployable),
        http_address=HOST,
        grpc_address=HOST,
        http_port=_choose_port(http_port, Settings().http_port),
        grpc_port=_choose_port(grpc_port, Settings().grpc_port),
        metrics_port=_choose_port(metrics_port, Settings().metrics_port),
        ui=ui,
        ui_address=HOST,
        ui_port=_choose_port(ui_port, Settings().ui_port),
        client_header=CLIENT_HEADER,
        # Some of the models fail to load on purpose.
        exit_on_error=False,
        strict_readiness=False,
        state_dir=state_dir,
        log_file=_log_file(state_dir),
        # The commands that the tour suggests would send the token in this variable.
        debug_token=os.environ.get("CLEARSPAN_DEBUG_TOKEN", ""),
        capture="failures",  # The tour suggests `clearspan replay`, which needs a capture.
        max_runaway_bytes=1 << 20,
    )


def _choose_port(asked: int | None, default: int) -> int:
    if asked is not None:
        return asked
    try:
        socket.create_server((HOST, default)).close()
    except OSError:
        return 0
    return default


def _log_file(state_dir: Path) -> Path:
    """Choose a log file, so that the log does not interrupt the tour.

    If the state folder cannot be written, the log is discarded and the demo goes on.
    """
    path = state_dir / "demo.log"
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text("")
    except OSError:
        return Path(os.devnull)
    return path

"""The parts of a running gateway. Only `server/` sees them all, and gives each part its share."""

from dataclasses import dataclass

from ..frontends.exchange import FrontendContext
from ..frontends.management import Management
from ..frontends.scrape import Scraper
from ..frontends.server_state import ServerState
from ..repository.manager import Repository
from ..settings import Settings
from ..storage.capture_recorder import CaptureRecorder
from ..storage.trace_store import TraceStore
from ..tracing.recorder import Recorder
from .frontend_processes.pool import FrontendPool


@dataclass(frozen=True)
class Gateway:
    """What `assemble` makes, and `lifecycle` starts and stops."""

    settings: Settings
    state: ServerState
    recorder: Recorder
    trace_store: TraceStore
    capture_recorder: CaptureRecorder
    repository: Repository
    frontends: FrontendContext
    management: Management
    scraper: Scraper
    debug_token: str
    frontend_pool: FrontendPool | None  # There is one only under --frontends.

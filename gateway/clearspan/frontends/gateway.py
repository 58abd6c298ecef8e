"""What the front ends share."""

from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING

from ..repository.manager import Repository
from ..settings import Settings
from ..storage.trace_store import TraceStore
from ..tracing.recorder import Recorder
from .access import Access
from .admission import Budget
from .errors import ErrorFormat
from .offload import Offloader
from .runtime_settings import LogSettings, TraceSettings
from .scrape import Scraper
from .shared_memory import Regions

if TYPE_CHECKING:
    from .exchange import Exchange

_START_TOGETHER_SECS = 10


@dataclass
class Gateway:
    settings: Settings
    recorder: Recorder
    archive: TraceStore
    repository: Repository
    trace_settings: TraceSettings
    log_settings: LogSettings
    debug_token: str
    access: Access = field(init=False)
    budget: Budget = field(init=False)
    errors: ErrorFormat = field(init=False)
    regions: Regions = field(init=False)
    scraper: Scraper = field(init=False)
    offloader: Offloader = field(default_factory=Offloader)
    ports: dict[str, int] = field(default_factory=dict)  # as bound, by protocol
    # The requests that clients are waiting for, so that a shutdown can end them.
    exchanges: set["Exchange"] = field(default_factory=set)
    started: bool = False  # the first loads are over
    draining: bool = False
    made_at: float = field(default_factory=monotonic)

    def __post_init__(self) -> None:
        """Raises SettingError."""
        self.access = Access(self.settings)
        self.budget = Budget(self.settings, self.repository.entries)
        self.errors = ErrorFormat(is_plain=self.settings.error_text == "plain")
        self.regions = Regions(is_allowed=self.settings.allow_client_shm)
        self.scraper = Scraper(self.repository, self.archive, self.budget)

    def is_starting(self) -> bool:
        """While it is, no model is reported ready.

        Triton answers only once every load is over, so scripts take one ready model to mean that
        all are settled. A slow or stuck load hides the other models only for a short while.
        """
        return not self.started and monotonic() - self.made_at < _START_TOGETHER_SECS

    def is_ready(self) -> bool:
        if not self.started or self.draining:
            return False
        return not self.settings.strict_readiness or self.repository.all_are_up()

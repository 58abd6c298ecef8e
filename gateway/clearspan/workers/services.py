"""What a worker's requests need from the rest of the gateway."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from clearspan_engines.protocol.queries import RepositoryQuery

from ..calls import Callee, ModelLoader
from ..metrics.custom import CustomMetrics
from ..settings import Settings
from ..tracing.recorder import Recorder


@dataclass(frozen=True)
class WorkerServices:
    """The parts that all workers share. The functions raise Fault."""

    settings: Settings
    recorder: Recorder
    custom_metrics: CustomMetrics
    find_model: Callable[[str, str], Callee]
    ask_repository: Callable[[RepositoryQuery], Awaitable[bool | None]]
    on_demand: ModelLoader | None = None

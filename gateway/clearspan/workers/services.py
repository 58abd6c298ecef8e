"""What a worker's requests need from the rest of the gateway."""

from typing import Any, Protocol

from ..metrics.custom import CustomMetrics
from ..models.model import Model
from ..settings import Settings
from ..tracing.recorder import Recorder


class Host(Protocol):
    settings: Settings
    recorder: Recorder
    custom_metrics: CustomMetrics

    def find(self, name: str, version: str) -> Model:
        """Raises Fault."""

    async def answer(self, query: Any) -> Any:
        """A model's question about the repository, or its order to it. Raises Fault."""

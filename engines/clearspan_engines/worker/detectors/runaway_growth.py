"""Finds a streamed output that grows without bound."""

from ...checks.growth import SizeSeries
from ...findings.catalogue.tensors import RESPONSE_TOO_LARGE
from ...findings.finding import Fault, Finding
from ...protocol.frames import Limits
from .base import OutputDetector, ProducedTensor


class RunawayGrowthDetector(OutputDetector):
    """Warns of growth that is faster than linear, and ends the stream at --max-runaway-bytes."""

    streams_only = True

    def __init__(self, limits: Limits | None = None) -> None:
        super().__init__(limits)
        self._series = SizeSeries()

    def inspect(self, output: ProducedTensor) -> Finding | None:
        series, size = self._series, output.size_bytes
        is_new_runaway = series.add(size)
        if size > (limit := self.limits.max_runaway_bytes) and series.still_growing:
            finding = RESPONSE_TOO_LARGE(
                f"{output.subject} kept growing, to {size} bytes, past the limit of {limit}",
                "stop the growth in the model or, if the size is meant, raise --max-runaway-bytes",
                actual_bytes=size,
                actual_shape=output.array.shape,
                setting="--max-runaway-bytes",
                limit=limit,
                sizes_bytes=list(series.sizes),
            )
            raise Fault(finding)
        return series.finding(output.model, output.name) if is_new_runaway else None

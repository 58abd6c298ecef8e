"""Warns when an output of a streaming ensemble grows without bound."""

from collections import defaultdict
from collections.abc import Iterator

from clearspan_engines.checks.growth import SizeSeries
from clearspan_engines.findings.catalogue.tensors import RUNAWAY_GROWTH
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.signature import Signature

from ..calls import Call
from .base import CallDetector


class GrowthAcrossCalls(CallDetector):
    """A step below a stream gets each response as a request of its own, so it sees no growth."""

    def applies_to(self, signature: Signature) -> bool:
        return signature.decoupled

    def inspect(self, call: Call) -> Iterator[Finding]:
        if call.model.recorder.models_blamed(RUNAWAY_GROWTH.name, call.record):
            return
        series: dict[str, SizeSeries] = defaultdict(SizeSeries)
        for index, response in enumerate(call.step.responses):
            if response.index != index:  # The record has left out the middle of a long stream.
                return
            for name, _, _, size in response.outputs:
                if series[name].add(size) and (made_by := call.model.producer_of(name, call.step)):
                    producer, tensor = made_by
                    yield series[name].finding(producer.name, tensor, version=producer.version)

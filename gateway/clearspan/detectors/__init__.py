"""The detectors that run in the gateway. They find what no single worker can see.

A new detector of finished calls, or of a model's batches and queue, is a file here and a line in
one of the lists below. Four others have no list, because each has a caller of its own: the front
ends call `json_tensors`, `label_counts` and `shared_memory_overlaps`, and the server runs
`busy_threads`. `procfs` and `cpu_quota` only take measurements, and other packages use them too.

The other kinds have their own lists: checks of a model at load in `repository/checks/`, and of
outputs and of a running worker in the worker's `detectors/`.
"""

from .base import CallDetector, ModelDetector
from .growth_across_calls import GrowthAcrossCalls
from .missing_outputs import MissingOutputs
from .sequence_slots import SequenceSlots
from .slow_first_request import SlowFirstRequest
from .split_batches import SplitBatches
from .wasted_delay import WastedDelay

CALL_DETECTORS: list[CallDetector] = [
    MissingOutputs(),
    GrowthAcrossCalls(),
]

MODEL_DETECTORS: list[type[ModelDetector]] = [
    SplitBatches,
    WastedDelay,
    SequenceSlots,
    SlowFirstRequest,
]

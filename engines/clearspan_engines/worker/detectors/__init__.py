"""The detectors that run in a worker, one in each file. `base.py` describes the three kinds.

To add one, write its file, put its class in a list below, and add its code to the catalogue.
"""

from .base import OutputDetector, ValueDetector, WorkerDetector
from .constant_output import ConstantOutputDetector
from .memory_growth import MemoryGrowthDetector
from .nan import NanDetector
from .printed_objects import PrintedObjectsDetector
from .runaway_growth import RunawayGrowthDetector
from .stalls import StallDetector
from .truncated_bytes import TruncatedBytesDetector

OUTPUT_DETECTORS: list[type[OutputDetector]] = [
    NanDetector,
    PrintedObjectsDetector,
    RunawayGrowthDetector,
    TruncatedBytesDetector,
]
VALUE_DETECTORS: list[type[ValueDetector]] = [
    ConstantOutputDetector,
]
WORKER_DETECTORS: list[type[WorkerDetector]] = [
    MemoryGrowthDetector,
    StallDetector,
]

"""The detectors that run in a worker, one in each file. `base.py` describes the two kinds.

To add one, write its file, put its class in a list below, and add its code to the catalogue.
"""

from .base import OutputDetector, WorkerDetector
from .memory_growth import MemoryGrowthDetector
from .nan import NanDetector
from .runaway_growth import RunawayGrowthDetector
from .stalls import StallDetector
from .truncated_bytes import TruncatedBytesDetector

OUTPUT_DETECTORS: list[type[OutputDetector]] = [
    NanDetector,
    RunawayGrowthDetector,
    TruncatedBytesDetector,
]
WORKER_DETECTORS: list[type[WorkerDetector]] = [
    MemoryGrowthDetector,
    StallDetector,
]

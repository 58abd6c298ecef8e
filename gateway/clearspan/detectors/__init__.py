"""The detectors that inspect a finished call. A new one is a file here, and a line in this list.

They find what no single worker can see. The other kinds have their own lists: checks of a model at
load in `repository/checks/`, and of outputs and of a running worker in the worker's `detectors/`.
"""

from .base import CallDetector
from .growth_across_calls import GrowthAcrossCalls
from .missing_outputs import MissingOutputs

CALL_DETECTORS: list[CallDetector] = [
    MissingOutputs(),
    GrowthAcrossCalls(),
]

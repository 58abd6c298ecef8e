"""The finding codes that engines raise. The catalogue defines and explains them."""

from ..findings.catalogue.configs import CONFIG_INVALID, SETTING_IGNORED
from ..findings.catalogue.devices import OUT_OF_MEMORY
from ..findings.catalogue.lifecycles import (
    BAD_EXECUTE_RETURN,
    BLS_ERROR_IGNORED,
    EXECUTE_RAISED,
    MODEL_ERROR,
)
from ..findings.catalogue.llms import OPTION_IGNORED, OPTION_UNSUPPORTED, PROMPT_REFUSED
from ..findings.catalogue.model_files import ARENA_GROWTH, TENSOR_MISBOUND
from ..findings.catalogue.requests import QUEUE_FULL, REQUEST_CANCELLED
from ..findings.catalogue.workers import LOAD_FAILED, STALL, WORKER_CRASHED

__all__ = [
    "ARENA_GROWTH", "BAD_EXECUTE_RETURN", "BLS_ERROR_IGNORED", "CONFIG_INVALID",
    "EXECUTE_RAISED", "LOAD_FAILED", "MODEL_ERROR", "OPTION_IGNORED", "OPTION_UNSUPPORTED",
    "OUT_OF_MEMORY", "PROMPT_REFUSED", "QUEUE_FULL", "REQUEST_CANCELLED", "SETTING_IGNORED",
    "STALL", "TENSOR_MISBOUND", "WORKER_CRASHED",
]  # fmt: skip

"""Tests models as a server would run them. docs/testing.md is the manual.

    with load_model("models/tokenizer") as model:
        outputs = model.infer({"TEXT": [["a short text"]]})

`load_model` runs one Python model in the test's own process. `serve_repository` starts a real
server for a whole repository. With either, a finding fails the test by raising `FindingError`.
"""

from clearspan_engines.findings.finding import Finding

from .arrays import Inputs, Outputs
from .errors import FindingError
from .loaded_model import LoadedModel, ModelSequence
from .loading import load_model
from .serving import ServedRepository, serve_repository
from .session import LogLine
from .stand_ins import StandIn

__all__ = [
    "Finding",
    "FindingError",
    "Inputs",
    "LoadedModel",
    "LogLine",
    "ModelSequence",
    "Outputs",
    "ServedRepository",
    "StandIn",
    "load_model",
    "serve_repository",
]

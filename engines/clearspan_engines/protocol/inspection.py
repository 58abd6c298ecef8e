"""The messages between `clearspan check` and the child process that reads model files."""

from typing import Any

from msgspec import Struct, field

from ..findings.finding import Finding


class FileToInspect(Struct, frozen=True):
    """One version's file, which findings show as `where`.

    `completes` says whether a load would complete the config from the file.
    """

    engine: str
    model: str
    version: str
    file: str
    where: str
    config: dict[str, Any]
    completes: bool


class Inspected(Struct, frozen=True):
    """What a file showed, or else the `obstacle` that kept it from being read.

    `config` has the tensors that the file adds to it, with their dims but not their datatypes.
    """

    findings: list[Finding] = field(default_factory=list)
    obstacle: str = ""
    config: dict[str, Any] | None = None

"""ModelSource: a model as its files describe it, which is what checks and loaders are given."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from clearspan_engines.findings.finding import Code, Fault, Finding, Severity, clip
from clearspan_engines.findings.places import python_source
from clearspan_engines.protocol.signature import Signature, TensorSpec

from ..batching.policy import JOINING_ENGINES
from .config.padding import pad_values, trims
from .config.schema import FieldPath, ModelConfig, protocol_type
from .gpus import NO_GPUS, Gpus

_MAX_EXCERPT_CHARS = 2000
PADDING_ENGINES = (*JOINING_ENGINES, "python")


@dataclass(frozen=True)
class ReadOptions:
    """The flags, and the facts about this machine, that affect how a model is read."""

    config_name: str = ""  # If this is set, configs/NAME.pbtxt is preferred to config.pbtxt.
    auto_complete: bool = True
    gpus: Gpus = NO_GPUS
    require_gpu: bool = False


@dataclass(frozen=True)
class ConfigText:
    """The text of a config and the line of each field, so that findings can point into it."""

    label: str  # This is the file as messages show it, such as "models/chat/config.pbtxt".
    lines: list[str] = field(default_factory=list)
    field_lines: dict[FieldPath, int] = field(default_factory=dict)

    def line_of(self, path: FieldPath) -> int | None:
        """Return the line of a field, or else of the nearest field that encloses it."""
        if path and path not in self.field_lines:
            items = [line for known, line in self.field_lines.items() if known[:-1] == path]
            if items:
                return min(items)
        while path and path not in self.field_lines:
            path = path[:-1]
        return self.field_lines.get(path)

    def place(self, line: int | None) -> str:
        return f"{self.label}:{line}" if line else self.label

    def excerpt(self, line: int | None) -> str:
        return clip(self.lines[line - 1].rstrip(), _MAX_EXCERPT_CHARS) if line else ""


@dataclass
class ModelSource:
    """One model's folder and config, with the faults that have been found in them."""

    name: str
    directory: Path
    label: str  # This is the folder as messages show it, such as "models/chat".
    config: ModelConfig  # Triton's defaults are filled in.
    text: ConfigText
    options: ReadOptions
    versions: list[int] = field(default_factory=list)  # These are served, in ascending order.
    engine: str = ""  # This is empty if clearspan has no engine for the backend.
    findings: list[Finding] = field(default_factory=list)
    # If part of the config could not be read, checks must not report that part as missing.
    readable: bool = True
    # If this is set, auto-complete may yet change the tensors, batch size or transaction policy.
    provisional: bool = False

    @property
    def failed(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    @property
    def parameters(self) -> dict[str, str]:
        return {key: value.string_value for key, value in self.config.parameters.items()}

    @property
    def step_names(self) -> list[str]:
        """The models that an ensemble calls, each once."""
        return list(dict.fromkeys(step.model_name for step in self.config.ensemble_scheduling.step))

    @property
    def has_workers(self) -> bool:
        """Whether it runs in workers here. Ensembles and remote models do not."""
        return self.engine not in ("ensemble", "remote")

    def model_filename(self, version: int) -> str:
        """Return what a worker opens in a version's folder. A Python model may be a package."""
        name: str = self.config.default_model_filename
        folder = f"{self.directory}/{version}/"
        return (
            python_source(folder + name).removeprefix(folder) if self.engine == "python" else name
        )

    def model_file(self, version: int) -> Path:
        return self.directory / str(version) / self.model_filename(version)

    def where(self, *path: str | int) -> str:
        """Return the `file:line` of a field, whose path is given as in ("input", 0, "dims")."""
        return self.text.place(self.text.line_of(path))

    def finding(
        self,
        code: Code,
        path: FieldPath,
        message: str,
        hint: str,
        /,
        *,
        severity: Severity | None = None,
        **context: Any,
    ) -> Finding:
        """Make a finding about this model that points at the config field `path`.

        An empty path points at the whole file. `severity` overrides the code's usual one.
        """
        line = self.text.line_of(path)
        place = {"model": self.name, "where": self.text.place(line)}
        finding = code(message, hint, **(place | context))
        return replace(finding, source=self.text.excerpt(line), severity=severity or code.severity)


def raise_first_error(findings: Iterable[Finding]) -> None:
    """Raise a Fault for the first finding that is an error, if there is one."""
    for finding in findings:
        if finding.severity == "error":
            raise Fault(finding)


def signature_of(source: ModelSource, version: int) -> Signature:
    """Return the tensors that a config declares, with the batch dimension in their shapes."""
    config = source.config
    batch = (-1,) if config.max_batch_size > 0 else ()

    def specs(side: str) -> dict[str, TensorSpec]:
        found: dict[str, TensorSpec] = {}
        for index, tensor in enumerate(getattr(config, side)):
            spec = TensorSpec(
                tensor.name,
                protocol_type(tensor.data_type),
                shape=(*batch, *tensor.dims),
                reshape=(*batch, *tensor.reshape.shape) if tensor.HasField("reshape") else None,
                optional=side == "input" and tensor.optional,
                ragged=side == "input" and tensor.allow_ragged_batch,
                where=source.where(side, index),
            )
            found.setdefault(tensor.name, spec)
        return found

    pads = source.engine in PADDING_ENGINES and config.max_batch_size > 0
    return Signature(
        source.name,
        str(version),
        specs("input"),
        specs("output"),
        config.max_batch_size,
        config.model_transaction_policy.decoupled,
        pad_values(config) if pads else {},
        trims(config) if pads else {},
    )

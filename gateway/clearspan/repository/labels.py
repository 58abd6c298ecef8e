"""Reads the label files that the classification extension names classes from."""

from collections.abc import Iterator
from contextlib import suppress

from clearspan_engines.findings.catalogue.configs import FILE_INVALID
from clearspan_engines.findings.finding import Fault, Finding

from .config.schema import ModelConfig
from .model_source import ModelSource


def read_labels(source: ModelSource, config: ModelConfig) -> dict[str, list[str]]:
    """The labels by output. Raises Fault if a file has gone since the config was checked."""
    labels = {}
    for index, output in enumerate(config.output):
        if output.label_filename:
            try:
                data = (source.directory / output.label_filename).read_bytes()
            except OSError as error:
                problem = f"cannot be read: {error.strerror}"
                hint = "restore it, and load the model"
                raise Fault(_finding(source, config, index, problem, hint)) from error
            # Bytes split only at CR and LF. Text would also split inside a label, at U+2028.
            lines = data.splitlines()
            labels[output.name] = [line.decode("utf-8-sig", "replace") for line in lines]
    return labels


def check_encoding(source: ModelSource, index: int) -> Iterator[Finding]:
    """Warn if an output's labels are not UTF-8. The model still loads, as it does in Triton."""
    with suppress(OSError):
        data = (source.directory / source.config.output[index].label_filename).read_bytes()
        for number, line in enumerate(data.splitlines(), 1):
            # UTF-16 with no byte order mark is valid UTF-8, but it is full of zero bytes.
            if b"\0" in line or line.decode(errors="replace").encode() != line:
                problem = f"is not UTF-8 at line {number}, so clients get garbled labels"
                finding = _finding(source, source.config, index, problem, "save it as UTF-8")
                finding.severity = "warning"
                yield finding
                return


def _finding(
    source: ModelSource, config: ModelConfig, index: int, problem: str, hint: str
) -> Finding:
    shown = f"{source.label}/{config.output[index].label_filename}"
    message = f"the label file of model `{source.name}`, {shown}, {problem}"
    return source.finding(
        FILE_INVALID, ("output", index, "label_filename"), message, hint, file=shown
    )

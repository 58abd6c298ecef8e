"""Reads the label files that the classification extension names classes from."""

from clearspan_engines.findings.catalogue.configs import FILE_INVALID
from clearspan_engines.findings.finding import Fault

from .config.schema import ModelConfig
from .model_source import ModelSource


def read_labels(source: ModelSource, config: ModelConfig) -> dict[str, list[str]]:
    """Return each output's labels. Raises Fault if a file has gone since it was checked."""
    labels = {}
    for index, output in enumerate(config.output):
        if output.label_filename:
            try:
                data = (source.directory / output.label_filename).read_bytes()
            except OSError as error:
                shown = f"{source.label}/{output.label_filename}"
                finding = source.finding(
                    FILE_INVALID,
                    ("output", index, "label_filename"),
                    f"the label file of model `{source.name}`, {shown}, "
                    f"cannot be read: {error.strerror}",
                    "restore it, and load the model",
                    file=shown,
                )
                raise Fault(finding) from error
            # Bytes split only at CR and LF. Text would also split inside a label, at U+2028.
            lines = data.splitlines()
            labels[output.name] = [line.decode("utf-8-sig", "replace") for line in lines]
    return labels

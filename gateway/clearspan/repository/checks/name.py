"""Checks that a config's `name` is the name of its folder."""

from collections.abc import Iterator

from clearspan_engines.findings.catalogue.configs import CONFIG_INVALID
from clearspan_engines.findings.finding import Finding

from ..model_source import ModelSource


def check_name(source: ModelSource) -> Iterator[Finding]:
    if source.config.name != source.name:
        yield source.finding(
            CONFIG_INVALID,
            ("name",),
            f"the config in folder `{source.name}` names the model `{source.config.name}`",
            "remove `name`, which defaults to the folder's, or rename the folder",
        )

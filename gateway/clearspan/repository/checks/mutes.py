"""Reads the warnings that a model's config mutes, and warns of an entry that cannot be read."""

import re
from collections.abc import Iterator
from contextlib import suppress

from clearspan_engines.findings.catalogue.configs import SETTING_IGNORED
from clearspan_engines.findings.finding import Finding

from ...mute_rules import MuteRule, finding_code
from ..model_source import ModelSource

MUTE_PARAMETER = "CLEARSPAN_MUTE"


def mute_rules(source: ModelSource) -> Iterator[MuteRule]:
    """Yield a rule for each `CODE` or `CODE:TENSOR` in the parameter."""
    for code, tensor in _entries(source):
        with suppress(ValueError):  # `check_mutes` reports it.
            yield MuteRule(finding_code(code), source.name, tensor)


def check_mutes(source: ModelSource) -> Iterator[Finding]:
    # This is only a warning, so that a config still loads on a release that lacks a newer code.
    for code, tensor in _entries(source):
        try:
            finding_code(code)
            _check_tensor(source, tensor)
        except ValueError as error:
            message = f"`{code}` in `{MUTE_PARAMETER}` of model `{source.name}` mutes nothing"
            path = ("parameters", MUTE_PARAMETER)
            yield source.finding(SETTING_IGNORED, path, message, str(error), field=MUTE_PARAMETER)


def _check_tensor(source: ModelSource, tensor: str) -> None:
    """Raise ValueError for a plain slip. Findings also name tensors that the config lacks."""
    declared = [each.name for each in (*source.config.input, *source.config.output)]
    if tensor in declared:
        return
    if tensor.partition(":")[0] == source.name:
        raise ValueError("leave out the model's name: in a config, a rule is CODE or CODE:TENSOR")
    if meant := [name for name in declared if name.casefold() == tensor.casefold()]:
        raise ValueError(f"did you mean the tensor `{meant[0]}`?")


def _entries(source: ModelSource) -> Iterator[tuple[str, str]]:
    for entry in re.findall(r"[^,\s][^,]*", source.parameters.get(MUTE_PARAMETER, "")):
        code, _, tensor = map(str.strip, entry.partition(":"))
        yield code, "" if tensor == "*" else tensor

"""The findings and hints that several checks word in the same way."""

from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches

from clearspan_engines.findings.catalogue.configs import SETTING_IGNORED
from clearspan_engines.findings.finding import Code, Finding, name_list, near_match

from ..model_source import ModelSource

ENSEMBLE_HINT = "an ensemble runs nothing itself; move it to the config of a step's model"
# This is stricter than `near_match`, because a model may have parameters of its own with any name.
_MISSPELLING_SIMILARITY = 0.85


def parameter_finding(
    source: ModelSource, code: Code, key: str, problem: str, hint: str
) -> Finding:
    """Make a finding about one of a config's `parameters`. `problem` completes its sentence."""
    message = f"`{key}` of model `{source.name}` {problem}"
    return source.finding(code, ("parameters", key), message, hint, field=key)


def ignored_parameter(source: ModelSource, key: str, hint: str) -> Finding:
    return parameter_finding(source, SETTING_IGNORED, key, "has no effect", hint)


def misspelt_parameters(source: ModelSource, known: Sequence[str]) -> Iterator[Finding]:
    """Warn of each parameter whose name is nearly, but not exactly, one of `known`."""
    for key in sorted(source.parameters.keys() - {*known}):
        for meant in get_close_matches(key.upper(), known, n=1, cutoff=_MISSPELLING_SIMILARITY):
            yield ignored_parameter(source, key, f"did you mean `{meant}`?")


def is_misspelling(key: str, meant: str) -> bool:
    """Say whether a parameter's name is `meant`, or nearly so."""
    return bool(get_close_matches(key.upper(), [meant], cutoff=_MISSPELLING_SIMILARITY))


def unknown_tensor_hint(name: str, side: str, declared: Collection[str]) -> str:
    """Suggest the declared tensor that `name` resembles, or else list them all."""
    meant = near_match(name, declared)
    return f"did you mean `{meant}`?" if meant else f"its {side}s are {name_list(declared)}"

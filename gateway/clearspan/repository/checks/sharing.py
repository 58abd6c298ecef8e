"""Reads whether a config asks its instances to share weights, and checks that it can."""

from collections.abc import Iterator

from clearspan_engines.findings.catalogue.configs import CONFIG_INVALID
from clearspan_engines.findings.finding import Finding

from ...parse_values import boolean
from ..model_source import ModelSource
from .messages import ignored_parameter, misspelt_parameters

# These engines can run several instances as threads of one process, on one copy of the weights.
SHARING_ENGINES = ("onnx", "torch")
SHARE_PARAMETER = "CLEARSPAN_SHARE_WEIGHTS"
# The second is the name that Triton's PyTorch backend uses.
_PARAMETERS = (SHARE_PARAMETER, "ENABLE_WEIGHT_SHARING")


def asks_to_share(source: ModelSource) -> bool | None:
    """Return the choice of a config that has passed `check_sharing`, or None if it makes none."""
    given = [source.parameters[key] for key in _PARAMETERS if key in source.parameters]
    return boolean(given[0]) if given and source.engine in SHARING_ENGINES else None


def check_sharing(source: ModelSource) -> Iterator[Finding]:
    if source.engine in SHARING_ENGINES:
        yield from misspelt_parameters(source, _PARAMETERS)
        for key in _PARAMETERS:
            try:
                boolean(text := source.parameters.get(key, "false"))
            except ValueError:
                message = f"parameter `{key}` of model `{source.name}` is `{text}`"
                hint = "make it true or false"
                yield source.finding(CONFIG_INVALID, ("parameters", key), message, hint, field=key)
    # Triton's name is not flagged, since a Python model may read it for itself.
    elif source.engine and SHARE_PARAMETER in source.parameters:
        hint = "only the instances of an ONNX or PyTorch model can share their weights"
        yield ignored_parameter(source, SHARE_PARAMETER, hint)

"""Reads an ensemble's parameters CLEARSPAN_WHEN:MODEL. `checks/conditions.py` reports mistakes."""

from ...models.ensemble.graph import Condition
from .schema import ModelConfig

WHEN_PARAMETER = "CLEARSPAN_WHEN"


def when_key(model: str) -> str:
    return f"{WHEN_PARAMETER}:{model}"


def conditions_of(config: ModelConfig) -> dict[str, Condition]:
    """Map each model that has a condition to it. That holds for all of the model's steps."""
    conditions = {}
    for key in sorted(config.parameters):
        name, colon, model = key.partition(":")
        if name == WHEN_PARAMETER and colon:
            text = config.parameters[key].string_value.strip()
            conditions[model] = Condition(text.removeprefix("!").strip(), not text.startswith("!"))
    return conditions

"""Finds placeholders that a templating step should have replaced."""

import re
from collections.abc import Iterator

from clearspan_engines.findings.catalogue.configs import CONFIG_TEMPLATE
from clearspan_engines.findings.finding import Finding

from ..config import schema
from ..config.schema import FieldPath, Message
from ..model_source import ModelSource

FILL_HINT = "replace it with a value, or run the script that fills in this template"
# `$$TRITON_MODEL_DIRECTORY` is Triton's own, and `$5` or `US$` is just text.
_PLACEHOLDER = re.compile(
    r"(?<!\$)\$\{[A-Za-z_][^{}]{0,200}\}|(?<![$A-Za-z0-9])\$[A-Z][A-Z0-9_]+\b"
    r"|^\$[A-Za-z_]\w+$|^\{\{ *[\w.]+ *\}\}$"
)
# With a placeholder in one of these, the model cannot load.
_VITAL_FIELDS = {
    "name",
    "backend",
    "platform",
    "default_model_filename",
    "output.label_filename",
    "ensemble_scheduling.step.model_name",
}


def check_placeholders(source: ModelSource) -> Iterator[Finding]:
    """Report placeholders inside strings. The parser reports those anywhere else."""
    for path, text in _strings(source.config, ()):
        match = _PLACEHOLDER.search(text)
        key = schema.dotted(path)
        vital = key in _VITAL_FIELDS
        # Prose around a placeholder suggests a prompt that the model itself fills in.
        if not match or (not vital and " " in _PLACEHOLDER.sub("", text).strip()):
            continue
        subject = f"`{key}`"
        if path[0] == "parameters":
            key = str(path[1])
            subject = f"parameter `{key}`"
        yield source.finding(
            CONFIG_TEMPLATE,
            path,
            f"{subject} of model `{source.name}` holds the unfilled placeholder `{match[0]}`",
            FILL_HINT if vital else f"{FILL_HINT}; until then the model gets that very text",
            severity="error" if vital else "warning",
            field=key,
            placeholder=match[0],
        )


def _strings(message: Message, path: FieldPath) -> Iterator[tuple[FieldPath, str]]:
    """Yield every string in a message, at any depth, after its path."""
    for field, value in message.ListFields():
        here = (*path, field.name)
        if schema.is_map(field):
            items = [((*here, key), value[key]) for key in sorted(value)]
        elif schema.is_repeated(field):
            items = [((*here, index), item) for index, item in enumerate(value)]
        else:
            items = [(here, value)]
        for item_path, item in items:
            if isinstance(item, str):
                yield item_path, item
            elif hasattr(item, "ListFields"):
                yield from _strings(item, item_path)

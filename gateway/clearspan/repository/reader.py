"""Reads a model's folder into a ModelSource, with every fault that its own files can show.

The config is parsed, Triton's defaults are filled in, and then the list in checks/ is run. A fault
becomes a finding and reading goes on, so that one run reports all the mistakes.
"""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from clearspan_engines.findings.catalogue.configs import (
    CONFIG_SYNTAX,
    CONFIG_TEMPLATE,
    FILE_INVALID,
    MODEL_DUPLICATED,
)
from clearspan_engines.findings.finding import Fault, Finding, clip

from . import layout
from .aliases import add_vllm_aliases
from .checks import files, run_checks, templates
from .checks.padding import check_padding
from .config import defaults, schema
from .config.backends import may_auto_complete
from .config.json_form import config_from_json
from .config.pbtxt.parser import SyntaxFault, parse
from .config.pbtxt.tokens import decode
from .config.schema import FieldPath, ModelConfig
from .model_source import ConfigText, ModelSource, ReadOptions

_MAX_CONFIG_BYTES = 16 * 2**20


def read_model(directory: Path, options: ReadOptions, override: str | None = None) -> ModelSource:
    """Read and check one model. An ensemble's wiring is checked later, against its steps.

    `override` is the JSON config of a load request, which takes the place of the file.
    """
    label = clip(layout.label_of(directory), 1000)
    name = label.rpartition("/")[2]
    source = ModelSource(name, directory, label, schema.empty_config(), ConfigText(label), options)
    filename = _config_filename(directory, options)
    if override is not None:
        _read_override(source, override)
    elif filename:
        _read_file(source, filename)
    for placeholder in templates.check_placeholders(source):
        source.findings.append(placeholder)
        if placeholder.severity == "error":
            source.readable = False
    _fill_in(source)
    if override is None and not filename and (finding := files.absent_config(source)):
        source.findings.append(finding)
        if source.failed:
            source.readable = False
            return source
    source.findings += files.check_versions(source)
    if source.readable:
        source.findings += run_checks(source)
    if not options.gpus.visible:
        defaults.move_to_cpu(source.config)
    return source


def complete(source: ModelSource, config: dict[str, Any]) -> ModelSource:
    """Return the model with the config that auto-complete gave it.

    The result's findings are only those that the new config brought: its errors, and the warnings
    about padding, which depend on the tensors and the batching that auto-complete adds.
    """
    result = dataclasses.replace(source, findings=[], provisional=False)
    try:
        result.config = config_from_json(config)
    except Fault as fault:
        result.findings.append(_json_finding(source, "auto-completed config", fault.finding))
        return result
    result.text = _remap_tensor_lines(source, result.config)
    result.config.backend = result.config.backend or source.config.backend
    defaults.fill_backend(result.config, ())
    defaults.fill_defaults(
        result.config, source.name, source.options.gpus, source.options.require_gpu
    )
    known = {finding.message for finding in source.findings}
    found = [finding for finding in run_checks(result) if finding.severity == "error"]
    found += [finding for finding in check_padding(result) if finding.severity != "error"]
    result.findings = [finding for finding in found if finding.message not in known]
    if not source.options.gpus.visible:
        defaults.move_to_cpu(result.config)
    return result


def duplicate_model(name: str, directories: Sequence[Path]) -> Finding:
    """Make the finding for a model name that several repositories have."""
    places = [layout.label_of(directory) for directory in directories]
    if len(set(places)) < len(places):  # Repositories are often all called `models`.
        places = [str(directory) for directory in directories]
    return MODEL_DUPLICATED(
        f"model `{name}` is in {len(places)} repositories: {', '.join(places)}",
        "keep one of the folders, or give them different names",
        model=name,
        where=places[0],
    )


def _config_filename(directory: Path, options: ReadOptions) -> str | None:
    custom = f"configs/{options.config_name}.pbtxt"
    if options.config_name and layout.exists(directory / custom):
        return custom
    # A broken link, or a folder that cannot be listed, is reported by the attempt to read.
    try:
        (directory / "config.pbtxt").lstat()
    except FileNotFoundError:
        return None
    except (OSError, ValueError):
        pass
    return "config.pbtxt"


def _read_file(source: ModelSource, filename: str) -> None:
    source.text = ConfigText(f"{source.label}/{filename}")
    path = source.directory / filename
    try:
        if path.stat().st_size > _MAX_CONFIG_BYTES or not path.is_file():
            raise ValueError("it is not a text file of at most 16 MiB")
        text = decode(path.read_bytes())
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        message = f"the config of model `{source.name}` cannot be read: {reason}"
        hint = "check its permissions and, if it is a link, its target"
        source.findings.append(source.finding(FILE_INVALID, (), message, hint))
        source.readable = False
        return
    parsed = parse(text)
    source.config = parsed.config
    source.text = ConfigText(source.text.label, text.split("\n"), parsed.lines)
    source.findings += [_syntax_finding(source, fault) for fault in parsed.faults]
    source.readable = not any(fault.lossy for fault in parsed.faults)


def _syntax_finding(source: ModelSource, fault: SyntaxFault) -> Finding:
    token, model = fault.token, f"model `{source.name}`"
    context: dict[str, Any] = {
        "model": source.name,
        "where": source.text.place(token.line),
        "line": token.line,
        "column": token.column,
        "field": fault.field,
    }
    # The client of a failed load sees only the message, so that has the line too.
    if token.kind == "placeholder":
        subject = f"`{fault.field}`" if fault.field else "the config"
        message = f"{subject} of {model} holds the unfilled placeholder {token} (line {token.line})"
        finding = CONFIG_TEMPLATE(message, templates.FILL_HINT, placeholder=token.text, **context)
    else:
        position = f"line {token.line}, column {token.column}"
        message = f"in the config of {model}, {fault.problem} ({position})"
        finding = CONFIG_SYNTAX(message, fault.hint, **context)
    return replace(finding, source=source.text.excerpt(token.line))


def _read_override(source: ModelSource, override: str) -> None:
    source.text = ConfigText(f"{source.label} (the load request's config)")
    try:
        source.config = config_from_json(json.loads(override.removeprefix("\ufeff")))
        return
    except Fault as fault:
        cause = fault.finding
    except (ValueError, RecursionError) as error:
        hint = "send it in the form that GET /v2/models/NAME/config gives, not as config.pbtxt text"
        cause = CONFIG_SYNTAX(f"the text is not JSON: {error}", hint)
    source.findings.append(_json_finding(source, "load request's config", cause))
    source.readable = False


def _json_finding(source: ModelSource, origin: str, cause: Finding) -> Finding:
    message = f"in the {origin} for model `{source.name}`, {cause.message}"
    return source.finding(CONFIG_SYNTAX, (), message, cause.hint, **cause.context)


def _fill_in(source: ModelSource) -> None:
    """Work out the versions, the engine and the defaults that the config leaves unsaid."""
    config = source.config
    on_disk = layout.versions_on_disk(source.directory)
    source.versions = layout.served_versions(config, on_disk)
    newest = max(source.versions or on_disk, default=1)
    source.engine = defaults.fill_backend(config, layout.names_in(source.directory / str(newest)))
    defaults.fill_defaults(config, source.name, source.options.gpus, source.options.require_gpu)
    if source.engine == "vllm":
        add_vllm_aliases(source)
    if not source.has_workers:
        source.versions = source.versions if on_disk else [1]
        source.provisional = source.engine == "remote" and not (config.input or config.output)
    elif source.options.auto_complete:
        source.provisional = any(
            may_auto_complete(config, source.model_file(version))
            for version in source.versions or [newest]
        )


def _remap_tensor_lines(source: ModelSource, completed: ModelConfig) -> ConfigText:
    """Keep each tensor's lines, though auto-complete may have moved it in its list."""
    moved: dict[FieldPath, FieldPath] = {}
    for side in ("input", "output"):
        now = [tensor.name for tensor in getattr(completed, side)]
        for index, tensor in enumerate(getattr(source.config, side)):
            if tensor.name in now and (side, now.index(tensor.name)) not in moved.values():
                moved[side, index] = (side, now.index(tensor.name))
    field_lines = {
        (*moved.get(path[:2], path[:2]), *path[2:]): line
        for path, line in source.text.field_lines.items()
        if path[0] not in ("input", "output") or path[:2] in moved
    }
    return dataclasses.replace(source.text, field_lines=field_lines)

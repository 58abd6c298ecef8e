"""Describes loads and restarts for the history, in which a diagnosis looks for what changed."""

from clearspan_engines.findings.finding import clip

from ..models.model import Model
from ..tracing.changes import Change, ChangeKind
from ..tracing.records import Record
from .model_source import ModelSource

_MAX_CONFIG_CHARS = 64 << 10


def loaded(model: Model, source: ModelSource, record: Record) -> Change:
    """Describe a version that has begun to serve. `record` is that of its load."""
    change = _change("load", record)
    change.version, change.digest = model.version, model.digest
    change.serving = tuple(map(str, source.versions))
    change.max_batch_size = model.signature.max_batch_size
    change.config, change.is_remote = config_text(source), source.engine == "remote"
    return change


def config_text(source: ModelSource) -> str:
    # A config is easiest to read in the user's own words, but a load request's config has no file.
    return clip("\n".join(source.text.lines) or str(source.config), _MAX_CONFIG_CHARS)


def load_failed(record: Record) -> Change:
    change = _change("load_failed", record)
    change.detail = record.error.code if record.error else ""
    return change


def restarted(version: int, instance: str, record: Record) -> Change:
    change = _change("restart", record)
    change.version, change.detail = str(version), instance
    return change


def _change(kind: ChangeKind, record: Record) -> Change:
    return Change(kind, record.end_wall_ns, record.server, record.model, span_id=record.span_id)

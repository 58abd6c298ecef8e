"""Says what a load changed, by comparing it with the load before."""

import difflib
from collections.abc import Iterable, Sequence

from ...tracing.changes import Change
from ...tracing.schema import Document

_MAX_DIFF_LINES = 60
_DIFF_CONTEXT_LINES = 1


def load_of(changes: Sequence[Change], model: str, version: str, digest: str) -> Change | None:
    """Find the latest load of a build."""
    wanted = ("load", model, version, digest)
    return next(
        (c for c in changes[::-1] if (c.kind, c.model, c.version, c.digest) == wanted), None
    )


def config_diff(old: Change | None, new: Change | None) -> str:
    """Return a unified diff of two loads' configs. It is empty if they are equal, or not known."""
    if old is None or new is None:
        return ""
    before, after = ([line.rstrip() for line in c.config.strip().split("\n")] for c in (old, new))
    lines = list(difflib.unified_diff(before, after, n=_DIFF_CONTEXT_LINES, lineterm=""))[2:]
    if len(lines) > _MAX_DIFF_LINES:
        lines[_MAX_DIFF_LINES:] = [f"... and {len(lines) - _MAX_DIFF_LINES:,} more lines"]
    return "\n".join(lines)


def change_documents(changes: Iterable[Change], *, private: bool) -> list[Document]:
    """Describe changes, which come oldest first. `private` adds the diffs of configs."""
    latest_loads: dict[tuple[str, str], Change] = {}
    documents = []
    for change in changes:
        document: Document = {
            "kind": change.kind,
            "time_ns": change.wall_ns,
            "server": change.server,
            "model": change.model or None,
            "version": change.version or None,
            "hash": change.digest or None,
            "detail": change.detail or None,
            "span_id": change.span_id or None,
            "changed": [],
        }
        if change.kind == "load":
            keys = [(change.model, change.version), (change.model, "")]
            old = latest_loads.get(keys[0]) or latest_loads.get(keys[1])
            latest_loads |= dict.fromkeys(keys, change)
            if old is not None:
                diff = config_diff(old, change)
                document["changed"] = _differences(old, change, bool(diff))
                if private and diff:
                    document["config_diff"] = diff
        documents.append(document)
    return documents


def _differences(old: Change, new: Change, has_new_config: bool) -> list[str]:
    # One hash covers the config and the code, so new code shows only with an unchanged config.
    differs = {
        "version": old.version != new.version,
        "config": has_new_config,
        "code": old.digest != new.digest and not has_new_config,
    }
    return [name for name, is_different in differs.items() if is_different]

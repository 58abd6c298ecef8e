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
    # A remote model often has the name of the model that it calls, and neither replaces the other.
    builds = {False: _Builds(), True: _Builds()}
    on_server: dict[tuple[str, str], Change] = {}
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
            old = builds[change.is_remote].replace(change)
            own = on_server.get((change.server, change.model))
            if own and own.is_remote != change.is_remote:
                old = own  # The model has gone from local to remote on this server, or back.
            on_server[change.server, change.model] = change
            if old is not None:
                diff = config_diff(old, change)
                document["changed"] = _differences(old, change, bool(diff))
                if private and diff:
                    document["config_diff"] = diff
        documents.append(document)
    return documents


class _Builds:
    """Follows the loads, to tell which build each one took the place of."""

    def __init__(self) -> None:
        self._of_version: dict[tuple[str, str], Change] = {}
        self._latest: dict[str, Change] = {}
        self._previous: dict[str, Change | None] = {}

    def replace(self, load: Change) -> Change | None:
        """Note a load, and return that of the same version if it was serving, or else the last."""
        latest = self._latest.get(load.model)
        # The versions of one load share its trace, and none of them replaces another.
        if latest is None or not load.span_id or latest.span_id != load.span_id:
            self._previous[load.model] = latest
        old = self._previous[load.model]
        if old is not None and load.version in old.serving:
            old = self._of_version.get((load.model, load.version))
        self._latest[load.model] = self._of_version[load.model, load.version] = load
        return old


def _differences(old: Change, new: Change, has_new_config: bool) -> list[str]:
    # One hash covers the config and the code, so new code shows only with an unchanged config.
    differs = {
        "version": old.version != new.version,
        "config": has_new_config,
        "code": old.digest != new.digest and not has_new_config,
    }
    return [name for name, is_different in differs.items() if is_different]

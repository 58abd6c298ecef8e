"""Tells a person's saves from a model's own writes to its folder. It has no clock and does no I/O.

A save takes several steps, so a change counts only once a further scan has found the file at rest.

Linux does not say who wrote a file. A change is therefore *suspect* if it came during a load, or
while the model's processes were writing something, and any other change is a person's. A missed
save is worse than a needless load, so a file's suspect changes reload the model too, until its
*patience* runs out. That bounds every loop. A change that is not suspect restores the patience.
"""

import math
from dataclasses import dataclass, field
from enum import IntEnum

from .watched_files import Snapshot, is_code, is_definition

# This is how many suspect changes of a file are followed, before and after a person has edited it.
_PATIENCE = 3
_PATIENCE_ONCE_EDITED = 20
# New files share one patience, because a model may make up a fresh name at each load.
_NEW_FILES = ""


@dataclass(frozen=True)
class RecentActivity:
    """What a model has done since the last scan."""

    is_loading: bool = False
    # If a load has ended since the last scan, this is the wall time of its end.
    load_ended_ns: int = 0
    has_written: bool = False
    has_failed: bool = False


@dataclass
class Saves:
    """What a scan found: the files that call for a reload, and those that no longer will."""

    saved: list[str] = field(default_factory=list)
    given_up: list[str] = field(default_factory=list)


class _Suspicion(IntEnum):
    NONE = 0
    WHILE_WRITING = 1
    WHILE_LOADING = 2


class SaveTracker:
    """Follows one model's files from scan to scan. `files` is the latest snapshot."""

    def __init__(self, files: Snapshot) -> None:
        self.files = files
        self._judged = dict(files)
        self._pending: dict[str, _Suspicion] = {}
        self._patience: dict[str, float] = {}
        self._has_reloaded = False

    def observe(self, files: Snapshot, activity: RecentActivity) -> Saves:
        moving = {name for name, _ in files.items() ^ self.files.items()}
        self.files = files
        for name in moving | self._pending.keys():
            suspicion = self._suspicion(name, activity, is_moving=name in moving)
            self._pending[name] = max(suspicion, self._pending.get(name, suspicion))
        saves = Saves()
        # A person's save may span several files, and a large copy may take many scans.
        if all(self._pending[name] for name in moving):
            for name in sorted(self._pending.keys() - moving):
                # Saved code makes the load in progress useless. Other files can wait for its end.
                if not activity.is_loading or (is_code(name) and not self._is_suspect_new(name)):
                    self._judge(name, activity, saves)
        self._has_reloaded |= bool(saves.saved)
        return saves

    def _suspicion(self, name: str, activity: RecentActivity, *, is_moving: bool) -> _Suspicion:
        if is_definition(name) or self._patience.get(name) == math.inf:
            return _Suspicion.NONE
        changed_ns = self.files[name].changed_ns if name in self.files else 0
        if is_moving and (activity.is_loading or changed_ns < activity.load_ended_ns):
            return _Suspicion.WHILE_LOADING
        # A model that prints is always writing, and that must not hide the saves of its modules.
        if activity.has_written and not (is_code(name) and name in self._judged):
            return _Suspicion.WHILE_WRITING
        return _Suspicion.NONE

    def _is_suspect_new(self, name: str) -> bool:
        return bool(self._pending[name]) and name not in self._judged

    def _judge(self, name: str, activity: RecentActivity, saves: Saves) -> None:
        is_suspect_new, suspicion = self._is_suspect_new(name), self._pending.pop(name)
        before, after = self._judged.pop(name, None), self.files.get(name)
        if after is not None:
            self._judged[name] = after
        if before == after:  # It was a temporary file.
            return
        is_first_load = suspicion is _Suspicion.WHILE_LOADING and not self._has_reloaded
        if not suspicion:
            self._patience[name] = math.inf if is_code(name) else _PATIENCE_ONCE_EDITED
            self._patience.pop(_NEW_FILES, None)
            saves.saved.append(name)
        elif is_suspect_new and activity.has_failed:  # It may be the file that the load lacked.
            self._spend_patience(_NEW_FILES, name, saves)
        elif is_suspect_new or (is_first_load and not is_code(name)):
            # The model probably wrote this file itself, so the change is not a user's save. Only a
            # code file keeps some patience, since a user may well edit it next.
            self._patience[name] = 1 if is_code(name) else -1
        else:
            self._spend_patience(name, name, saves)
        if after is None:
            self._patience.pop(name, None)

    def _spend_patience(self, key: str, name: str, saves: Saves) -> None:
        left = self._patience.get(key, _PATIENCE)
        self._patience[key] = left - 1
        if left > 0:
            saves.saved.append(name)
        elif left == 0:
            saves.given_up.append(name)

"""Waits for a model with a time limit, which does not run while someone is debugging."""

import sys
import traceback
from collections.abc import Callable

DEFAULT_TIMEOUT_SECS = 30.0
_SLICE_SECS = 0.1


def wait_for(is_done_within: Callable[[float], bool], timeout_secs: float | None) -> bool:
    """Call a function like `Event.wait` until it returns True. Return False at the time limit.

    Slices are counted and the clock is not read, so time that a debugger has frozen is left out.
    """
    left_secs = float("inf") if timeout_secs is None else timeout_secs
    while not is_done_within(min(_SLICE_SECS, max(left_secs, 0.01))):
        if not _is_debugging():
            left_secs -= _SLICE_SECS
            if left_secs <= 0:
                return False
    return True


def _is_debugging() -> bool:
    # PyCharm and VS Code both attach pydevd.
    find_debugger = getattr(sys.modules.get("pydevd"), "get_global_debugger", None)
    if find_debugger and find_debugger():
        return True
    # pdb, ipdb and pudb all stop a thread inside a method of `bdb` or of `pdb`.
    hook = getattr(sys.breakpointhook, "__code__", None)
    return any(
        frame.f_globals.get("__name__") in ("bdb", "pdb") or frame.f_code is hook
        for top in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(top)
        # `python -m pdb` runs the whole program below these.
        if frame.f_code.co_name not in ("run", "_run", "runcall", "main", "<module>")
    )

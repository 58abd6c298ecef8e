"""Explains a worker that died or froze, from its exit status and faulthandler's dump."""

import linecache
import re
import signal

from msgspec.structs import replace

from clearspan_engines.findings.catalogue.workers import STALL, WORKER_CRASHED
from clearspan_engines.findings.finding import Finding, clip
from clearspan_engines.findings.places import Place, is_models_file, show_place
from clearspan_engines.protocol.frames import Load

# The dump of a crash begins with this, and that of a freeze does not.
FATAL_MARKER = "Fatal Python error"
MAX_DUMP_CHARS = 256 << 10
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_THREAD = re.compile(r"^(?=(?:Current thread|Thread) 0x)", re.MULTILINE)
_CRASHED_THREAD = re.compile(r"^Current thread (0x[0-9a-f]+)", re.MULTILINE)
_NATIVE_CRASH = "native code crashed; check that library's version, and the arguments on that line"
_SIGNAL_HINTS = {
    "SIGKILL": "look for the kernel's out-of-memory killer (`dmesg`) or a container's memory limit",
    "SIGILL": "a library may use instructions that this CPU lacks, such as AVX; install a build "
    "for this CPU",
    "SIGBUS": "look for a full /dev/shm, or a memory-mapped file that was overwritten while in use",
    **dict.fromkeys(("SIGSEGV", "SIGABRT", "SIGFPE", "SIGTRAP"), _NATIVE_CRASH),
}
_LOADER_FAILED = re.compile(r"error while loading shared libraries|version `GLIBC_")


def explain_crash(load: Load, status: int, dump: str, output: str, *, loading: bool) -> Finding:
    """Make the finding for a worker that died.

    `status` is negative for a signal, and `output` is the last text that the process wrote.
    """
    name = _signal_name(-status) if status < 0 else ""
    how = f"was killed by {name}" if name else f"exited with status {status}"
    last_line = output.strip().rpartition("\n")[2]
    if name:
        hint = _SIGNAL_HINTS.get(name, "find what sent it: another process, or a library's timer")
    elif loading and "No module named" in last_line:
        how += f" ({last_line})"
        hint = "install numpy and msgspec in the environment that EXECUTION_ENV_PATH names"
    elif loading and _LOADER_FAILED.search(last_line):
        how += f" ({last_line})"
        hint = "build the environment that EXECUTION_ENV_PATH names on the server's own system"
    else:
        hint = "look for a call to `os._exit` or C's `exit` in the model or its libraries"
    finding = WORKER_CRASHED(
        f"the worker of model `{load.model}` {how}" + (" while loading" if loading else ""),
        hint,
        model=load.model,
        version=load.version,
        instance=load.instance,
        signal=name,
        exit_status=None if name else status,
    )
    finding = replace(finding, traceback=clip(f"{output[-2000:]}\n{dump[:14000]}".strip(), 16_000))
    current_first = sorted(_THREAD.split(dump), key=lambda text: not text.startswith("Current"))
    return _with_model_line(finding, load, current_first)


def crashed_thread(dump: str) -> int | None:
    """Return the `threading.get_ident` of the thread that crashed, if it was one of Python's."""
    found = _CRASHED_THREAD.search(dump)
    return int(found[1], 16) if found else None


def explain_bystander(load: Load, culprit: str, cause: Finding | None) -> Finding:
    """Make the finding for an instance whose process was ended by another instance, `culprit`."""
    return WORKER_CRASHED(
        f"instance `{load.instance}` of model `{load.model}` was lost with `{culprit}`, whose "
        "process it shares" + (f": {cause.message}" if cause else ""),
        "fix that fault; to give each instance a process of its own, set the parameter "
        "CLEARSPAN_SHARE_WEIGHTS to false",
        model=load.model,
        version=load.version,
        instance=load.instance,
    )


def explain_freeze(load: Load, dump: str) -> Finding:
    """Make the finding for a worker whose watchdog cannot run, because a thread holds the GIL."""
    finding = STALL(
        f"model `{load.model}` has made no progress for {load.limits.stall_secs:g} s: "
        "it is stuck in native code that holds the GIL",
        "see what that call waits for; if it is only slow, raise --stall-secs",
        model=load.model,
        version=load.version,
        instance=load.instance,
    )
    finding = replace(finding, traceback=clip(dump, 16_000))
    # A thread that is in one of the standard library's waits does not hold the GIL. Of the rest,
    # the main thread, which is dumped last, is the likeliest.
    threads = reversed(_THREAD.split(dump))
    return _with_model_line(finding, load, sorted(threads, key=_is_waiting))


def _is_waiting(thread: str) -> bool:
    innermost = _FRAME.search(thread)
    waits = ("/threading.py", "/queue.py", "/selectors.py", "/link.py")
    return innermost is None or innermost[1].endswith(waits)


def _with_model_line(finding: Finding, load: Load, threads: list[str]) -> Finding:
    """Point a finding at the first line of the model's own code in these threads' stacks."""
    for thread in threads:
        for file, line in _FRAME.findall(thread):
            place: Place = (_ESCAPE.sub(lambda m: chr(int(m[0][2:], 16)), file), int(line))
            if is_models_file(place[0], load.directory):
                where = show_place(place, load.directory, load.label)
                linecache.checkcache(place[0])
                source = clip(linecache.getline(*place).strip(), 300)
                return replace(finding.with_context(where=where), source=source)
    return finding


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"

"""Watches vLLM's child processes, which say neither how far a load is nor why one failed."""

import fcntl
import os
import re
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from time import monotonic, monotonic_ns, thread_time

from ..sdk import Reporter, WorkerState, start_own_thread

_STDOUT, _STDERR = 1, 2
_PIPE_BYTES = 1 << 20
_KEPT_PIECES = 256
_RECENT_SECS = 30
_SAMPLE_SECS = 1.0
_BUSY_CPU_SECS = 0.02  # The worker's own threads use less than this in one sample.
# A process gets vLLM's own title only once it has imported vLLM.
_ENGINE_COMMAND = re.compile(r"VLLM::|--multiprocessing-fork")
_WEIGHTS_FILE = re.compile(
    rb"\.(safetensors|gguf|pth?)$|pytorch_model[^/]*\.bin$|/blobs/\w{64}$", re.M
)
_IMPORTING = "importing vLLM and reading the model's config"
_STARTING = "starting vLLM's engine"
_LOADING = "loading weights"
_WARMING = "compiling and warming up"


class ChildOutput:
    """Passes on what the children print, and keeps the end of it."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._pieces: deque[tuple[float, bytes]] = deque(maxlen=_KEPT_PIECES)

    @contextmanager
    def inherited(self) -> Iterator[None]:
        """Capture the output of the processes that start within this block."""
        reader, writer = os.pipe()
        with suppress(OSError):  # A large pipe does not fill up while native code holds the GIL.
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        stdout, stderr = os.dup(_STDOUT), os.dup(_STDERR)
        start_own_thread("children", lambda: self._relay(reader, stderr), self._reporter.report_bug)
        os.dup2(writer, _STDOUT)
        os.dup2(writer, _STDERR)
        os.close(writer)
        try:
            yield
        finally:
            os.dup2(stdout, _STDOUT)
            os.dup2(stderr, _STDERR)
            os.close(stdout)  # The relay keeps the copy of stderr.

    def recent(self) -> str:
        """Return what the children printed in the last 30 seconds."""
        since = monotonic() - _RECENT_SECS
        pieces = (piece for at, piece in self._pieces.copy() if at > since)
        return b"".join(pieces).decode(errors="replace")

    def _relay(self, reader: int, target: int) -> None:
        with open(target, "wb", closefd=False) as stream:
            while piece := os.read(reader, 1 << 16):
                self._pieces.append((monotonic(), piece))
                stream.write(piece)
                stream.flush()


@contextmanager
def work_is_progress(state: WorkerState, reporter: Reporter) -> Iterator[None]:
    """Count CPU use by any of the worker's processes as progress, since a load takes minutes.

    This also reports each stage of the load.
    """
    done = threading.Event()

    def watch() -> None:
        before, stage = _cpu_secs(), _IMPORTING
        reporter.note_load_stage(stage)
        while not done.wait(_SAMPLE_SECS):
            now = _cpu_secs()
            if abs(now - before) > _BUSY_CPU_SECS:
                state.progress_ns = monotonic_ns()
            before, earlier_stage = now, stage
            stage = next_stage(stage, *_look_at_engine())
            if stage != earlier_stage and not done.is_set():
                reporter.note_load_stage(stage)

    if find_spec("psutil"):  # Without it, vLLM is missing too, and the load is about to fail.
        start_own_thread("loading", watch, reporter.report_bug)
    try:
        yield
    finally:
        done.set()


def next_stage(stage: str, has_engine: bool, maps_weights: bool) -> str:
    """Work out a load's stage from the last one, and from what the engine's processes hold."""
    if maps_weights:
        return _LOADING
    if stage in (_LOADING, _WARMING):
        return _WARMING
    return _STARTING if has_engine else stage


def _look_at_engine() -> tuple[bool, bool]:
    """Say whether the engine has a process yet, and whether it has a file of weights mapped."""
    import psutil

    has_engine = maps_weights = False
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            if _ENGINE_COMMAND.search(" ".join(process.cmdline())):
                has_engine = True
                maps = Path(f"/proc/{process.pid}/maps").read_bytes()
                maps_weights |= bool(_WEIGHTS_FILE.search(maps))
    return has_engine, maps_weights


def _cpu_secs() -> float:
    """Return the CPU time of the worker and its descendants, less that of this thread."""
    import psutil

    worker = psutil.Process()
    total = -thread_time()
    for process in (worker, *worker.children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total

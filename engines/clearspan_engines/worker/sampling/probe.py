"""Takes one sample: where each batch is, and what its threads did since the sample before."""

import sys
import threading
from collections.abc import Iterable
from itertools import chain, islice

from ..profile import Sample, Times
from ..state import WorkerBatch
from .clocks import Clocks, ThreadMeter
from .strands import Strand, StrandReader, best_strands, current_frames

# A sampler that is this late, and has blocked this often, was kept from the GIL by C code. One
# that is late for want of a core blocks only once or twice.
HELD_NS = 15_000_000
HELD_SLEEPS = 4
_MAX_RESTING_METERS = 8
_MIN_RUNNING_SHARE = 0.2
# The sampler waits one switch interval for the GIL. If the model releases the GIL meanwhile, as it
# does in `send`, the sample lands on that line. A short interval keeps this bias small.
_DEFAULT_SWITCH_SECS, _SHORT_SWITCH_SECS = 0.005, 0.001
_MAX_OTHERS_SHARE = 0.15


class Probe:
    """Joins the stacks of threads with their clocks. Only one thread may use it at a time."""

    def __init__(self, reader: StrandReader, clocks: Clocks) -> None:
        self._reader, self._clocks = reader, clocks
        self._meters: dict[int, ThreadMeter] = {}  # The keys are native ids.
        self._read_ns = self._process_cpu_ns = 0
        self._has_short_switch = False

    def rest(self, now_ns: int) -> None:
        """Read the clocks while no batch is old, so that a sample does not count earlier work."""
        clocks, main = self._clocks, threading.main_thread().native_id or 0
        for thread in {main, *islice(self._meters, _MAX_RESTING_METERS)}:
            if cpu_ns := clocks.cpu_ns(thread):
                self._meter(thread).restart(now_ns, cpu_ns, clocks.runnable_ns(thread))
            else:
                self._forget(thread)
        self._read_ns, self._process_cpu_ns = now_ns, clocks.process_cpu_ns()

    def restore_switch_interval(self) -> None:
        """Undo the change that `sample` may have made to the GIL's switch interval."""
        self._use_short_switch(False)

    def sample(
        self, since: dict[WorkerBatch, int], due_ns: int, now_ns: int, sleeps: int
    ) -> dict[WorkerBatch, Sample]:
        """Sample each batch, for the time from its entry in `since` until now.

        The sample was meant for `due_ns`, and the sampler has blocked `sleeps` times to take it.
        """
        held = now_ns - due_ns >= HELD_NS and sleeps >= HELD_SLEEPS
        strands = self._read_strands(since, held)
        meters = self._read_meters(chain(*strands.values()), now_ns, waited_for_gil=sleeps > 1)
        process_cpu_ns = self._clocks.process_cpu_ns()
        used_ns = process_cpu_ns - self._process_cpu_ns
        elapsed_ns = now_ns - max(self._read_ns, min(batch.begun_ns for batch in since))
        self._read_ns, self._process_cpu_ns = now_ns, process_cpu_ns
        samples = {
            batch: _divide(
                strands[batch],
                meters,
                wall_ns=now_ns - since_ns,
                planned_ns=max(0, due_ns - since_ns),
                process_cpu_ns=used_ns,
                elapsed_ns=max(1, elapsed_ns),
            )
            for batch, since_ns in since.items()
        }
        for meter in meters.values():
            meter.spend(now_ns - min(since.values()))
        # A short interval would slow down several threads that take turns with the GIL.
        busiest_ns = max((meter.used_ns for meter in meters.values()), default=0)
        others_ns = used_ns - busiest_ns
        self._use_short_switch(others_ns < _MAX_OTHERS_SHARE * elapsed_ns)
        return samples

    def _read_strands(
        self, batches: Iterable[WorkerBatch], held: bool
    ) -> dict[WorkerBatch, list[Strand]]:
        frames = current_frames()
        # This thread's own frame refers to `frames`, and the cycle would keep the model's alive.
        del frames[threading.get_ident()]
        strands = {batch: self._reader.read(batch, frames, held) for batch in batches}
        # A batch with no code of its own running has been handed to a thread that serves many.
        shared = [] if all(strands.values()) else self._reader.read_shared(frames, held)
        return {batch: own or shared for batch, own in strands.items()}

    def _read_meters(
        self, strands: Iterable[Strand], now_ns: int, *, waited_for_gil: bool
    ) -> dict[int, ThreadMeter]:
        """Read the meter of each strand's thread, and return them by the strands' `thread`."""
        clocks = self._clocks
        native_ids = {thread.ident: thread.native_id for thread in threading.enumerate()}
        for ended in self._meters.keys() - set(native_ids.values()):
            self._forget(ended)
        meters = {}
        for ident in {strand.thread for strand in strands}:
            if thread := native_ids.get(ident):
                earlier_ns, runnable_ns = clocks.cpu_ns(thread), clocks.runnable_ns(thread)
                cpu_ns = clocks.cpu_ns(thread)
                # A thread that runs C code without the GIL shows by its clock, which is moving.
                seems_running = waited_for_gil or cpu_ns > earlier_ns
                meters[ident] = self._meter(thread)
                meters[ident].read(now_ns, cpu_ns, runnable_ns, seems_running=seems_running)
        return meters

    def _meter(self, thread: int) -> ThreadMeter:
        if thread not in self._meters:
            self._meters[thread] = ThreadMeter(self._read_ns)
        return self._meters[thread]

    def _forget(self, thread: int) -> None:
        self._meters.pop(thread, None)
        self._clocks.forget(thread)

    def _use_short_switch(self, wanted: bool) -> None:
        """Change the GIL's switch interval, unless the model has chosen its own."""
        if wanted != self._has_short_switch:
            old, new = _DEFAULT_SWITCH_SECS, _SHORT_SWITCH_SECS
            old, new = (old, new) if wanted else (new, old)
            is_ours = round(sys.getswitchinterval(), 6) == old
            if is_ours:
                sys.setswitchinterval(new)
            self._has_short_switch = wanted and is_ours


def _divide(
    strands: list[Strand],
    meters: dict[int, ThreadMeter],
    *,
    wall_ns: int,
    planned_ns: int,
    process_cpu_ns: int,
    elapsed_ns: int,
) -> Sample:
    """Divide a batch's time evenly among its best strands.

    The sample would have stood for `planned_ns` had it been on time. The whole process has used
    `process_cpu_ns` over the last `elapsed_ns`.
    """

    def is_running(thread: int) -> bool:
        meter = meters.get(thread)
        return meter is not None and sum(meter.share(wall_ns)) >= _MIN_RUNNING_SHARE * wall_ns

    chosen = best_strands(strands, is_running)
    sample: Sample = []
    for strand in chosen:
        stack, times = strand.stack, Times(wall_ns // len(chosen))
        used_ns = 0
        if meter := meters.get(strand.thread):
            times.cpu_ns, times.runnable_ns = meter.share(times.wall_ns)
            used_ns = meter.used_ns
        blocked_ns = times.wall_ns - times.cpu_ns - times.runnable_ns
        others_share = max(0, min(1, (process_cpu_ns - used_ns) / elapsed_ns))
        times.other_cpu_ns = int(blocked_ns * others_share)
        if strand.is_shared:
            times.shared_thread_ns = times.wall_ns
        # Only a thread that ran on while the sampler was kept out can have held the GIL.
        if strand.inferred and used_ns >= planned_ns + HELD_NS // 2:
            stack, (_, times.first_line, times.last_line) = strand.inferred
            times.inferred_ns = times.wall_ns
        sample.append((stack, times))
    return sample or [((), Times(wall_ns))]

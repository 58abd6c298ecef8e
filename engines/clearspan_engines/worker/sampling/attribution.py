"""Takes one sample, and attributes the time since the previous one to each batch's stacks."""

import threading
from collections.abc import Iterable
from itertools import chain, islice

from ..profile import StackSample, Times
from ..state import WorkerBatch
from .clocks import Clocks, ThreadMeter
from .stack_reader import ObservedStack, StackReader, best_stacks

# A sampler that is this late, and has blocked this often, was kept from the GIL by C code. A thread
# that waits for the GIL blocks anew in each switch interval, unlike one that lacks a core.
GIL_HELD_MIN_DELAY_NS = 15_000_000
GIL_HELD_MIN_CONTEXT_SWITCHES = 4
_MAX_BASELINE_THREADS = 8
_MIN_RUNNING_SHARE = 0.2


class TimeAttributor:
    """Joins the stacks of threads with their CPU clocks. Only one thread may use it at a time."""

    def __init__(self, reader: StackReader, clocks: Clocks) -> None:
        self._reader, self._clocks = reader, clocks
        self._meters: dict[int, ThreadMeter] = {}  # The keys are native thread ids.
        self._read_ns = self._process_cpu_ns = 0

    def reset_baseline(self, now_ns: int) -> None:
        """Read the CPU clocks, so that the next sample does not count the work done before now."""
        clocks, main = self._clocks, threading.main_thread().native_id or 0
        for native_id in {main, *islice(self._meters, _MAX_BASELINE_THREADS)}:
            if cpu_ns := clocks.cpu_ns(native_id):
                self._meter(native_id).restart(now_ns, cpu_ns, clocks.runnable_ns(native_id))
            else:
                self._forget(native_id)
        self._read_ns, self._process_cpu_ns = now_ns, clocks.process_cpu_ns()

    def sample(
        self, since: dict[WorkerBatch, int], due_ns: int, now_ns: int, context_switches: int
    ) -> dict[WorkerBatch, StackSample]:
        """Sample each batch, for the time from its entry in `since` until now.

        The sample was planned for `due_ns`. The sampler's thread has blocked `context_switches`
        times since it last ran: once on its timer, and any more probably on the GIL.
        """
        is_late = now_ns - due_ns >= GIL_HELD_MIN_DELAY_NS
        gil_was_held = is_late and context_switches >= GIL_HELD_MIN_CONTEXT_SWITCHES
        stacks = self._reader.read(since, gil_was_held=gil_was_held)
        waited_for_gil = context_switches > 1
        meters = self._read_meters(chain(*stacks.values()), now_ns, waited_for_gil=waited_for_gil)
        process_cpu_ns = self._clocks.process_cpu_ns()
        used_ns = process_cpu_ns - self._process_cpu_ns
        elapsed_ns = now_ns - max(self._read_ns, min(batch.begun_ns for batch in since))
        self._read_ns, self._process_cpu_ns = now_ns, process_cpu_ns
        samples = {
            batch: _divide_time(
                stacks[batch],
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
        return samples

    def _read_meters(
        self, observed: Iterable[ObservedStack], now_ns: int, *, waited_for_gil: bool
    ) -> dict[int, ThreadMeter]:
        """Update the meter of each stack's thread, and return the meters by `thread_id`."""
        clocks = self._clocks
        native_ids = {thread.ident: thread.native_id for thread in threading.enumerate()}
        for ended in self._meters.keys() - set(native_ids.values()):
            self._forget(ended)
        meters = {}
        for thread_id in {each.thread_id for each in observed}:
            if native_id := native_ids.get(thread_id):
                earlier_ns, runnable_ns = clocks.cpu_ns(native_id), clocks.runnable_ns(native_id)
                cpu_ns = clocks.cpu_ns(native_id)
                # A thread whose clock moves between two readings is running C code without the GIL.
                seems_running = waited_for_gil or cpu_ns > earlier_ns
                meter = meters[thread_id] = self._meter(native_id)
                meter.read(now_ns, cpu_ns, runnable_ns, seems_running=seems_running)
        return meters

    def _meter(self, native_id: int) -> ThreadMeter:
        if native_id not in self._meters:
            self._meters[native_id] = ThreadMeter(self._read_ns)
        return self._meters[native_id]

    def _forget(self, native_id: int) -> None:
        self._meters.pop(native_id, None)
        self._clocks.forget(native_id)


def _divide_time(
    observed: list[ObservedStack],
    meters: dict[int, ThreadMeter],
    *,
    wall_ns: int,
    planned_ns: int,
    process_cpu_ns: int,
    elapsed_ns: int,
) -> StackSample:
    """Divide a batch's time evenly among its best stacks.

    The sample would have stood for `planned_ns` had it been on time. The whole process has used
    `process_cpu_ns` over the last `elapsed_ns`.
    """

    def is_running(thread_id: int) -> bool:
        meter = meters.get(thread_id)
        return meter is not None and sum(meter.share(wall_ns)) >= _MIN_RUNNING_SHARE * wall_ns

    chosen = best_stacks(observed, is_running)
    sample: StackSample = []
    for each in chosen:
        stack, times = each.stack, Times(wall_ns // len(chosen))
        used_ns = 0
        if meter := meters.get(each.thread_id):
            times.cpu_ns, times.runnable_ns = meter.share(times.wall_ns)
            used_ns = meter.used_ns
        blocked_ns = times.wall_ns - times.cpu_ns - times.runnable_ns
        others_share = max(0, min(1, (process_cpu_ns - used_ns) / elapsed_ns))
        times.other_cpu_ns = int(blocked_ns * others_share)
        if each.is_shared:
            times.shared_thread_ns = times.wall_ns
        # Only a thread that ran on while the sampler was kept out can have held the GIL.
        if each.inferred and used_ns >= planned_ns + GIL_HELD_MIN_DELAY_NS // 2:
            stack, times.first_line, times.last_line = each.inferred
            times.inferred_ns = times.wall_ns
        sample.append((stack, times))
    return sample or [((), Times(wall_ns))]

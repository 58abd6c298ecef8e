"""Decides when to sample, adds each sample to the profiles of calls, and sends the profiles.

The sampler has no thread of its own. The watchdog's thread *polls* it at `due_ns`, and each poll
samples the batches that have run for --profile-after-ms, then schedules the next poll.

While batches keep coming, there is a poll at least once in each --profile-after-ms, so a quick
batch costs only a read of `needs_waking`. When they stop, the sampler sets `needs_waking` and
schedules nothing, so an idle worker does not wake for it.
"""

import sys
import threading
from random import Random
from time import monotonic_ns

from ...protocol.frames import Profiled
from ..ledger import Ledger
from ..link import Link
from ..profile import Profile, StackSample
from ..reporter import Reporter
from ..state import WorkerBatch, WorkerCall, WorkerState
from .attribution import GIL_HELD_MIN_CONTEXT_SWITCHES, GIL_HELD_MIN_DELAY_NS, TimeAttributor
from .clocks import Clocks
from .stack_reader import StackReader

NEVER = sys.maxsize
_MIN_INTERVAL_NS = 10_000_000
_USUAL_INTERVAL_NS = 30_000_000
_MAX_INTERVAL_NS = 250_000_000
# The interval is at least this many times what a sample costs, however many streams there are.
_INTERVAL_PER_COST = 70
# One ordinary sample says too little to be worth storing.
_MIN_PUBLISHED_NS = 18_000_000
# A running call's profile is sent at this size and then as it grows, in case the worker crashes.
_FIRST_INTERIM_NS = 500_000_000
_INTERIM_GROWTH = 1.5
_RETRY_AFTER_ERROR_NS = 1_000_000_000


def _interval_ns(age_ns: int) -> int:
    """Return the time until the next sample of a call that has run for `age_ns`.

    The first samples come sooner, so that a short call gets several. A long stream gets few.
    """
    return min(age_ns * 2 // 3, max(_USUAL_INTERVAL_NS, age_ns // 50), _MAX_INTERVAL_NS)


class Sampler:
    """Profiles the calls that run for longer than --profile-after-ms.

    The watchdog's thread calls `run_if_due` whenever it wakes, and wakes at `due_ns` at the latest.
    """

    def __init__(
        self, link: Link, state: WorkerState, reporter: Reporter, ledger: Ledger, clocks: Clocks
    ) -> None:
        self.needs_waking = False
        self.due_ns = NEVER
        self._link, self._state, self._reporter, self._clocks = link, state, reporter, clocks
        self._after_ns = reporter.limits.profile_after_ms * 1_000_000
        self._poll_interval_ns = max(self._after_ns, _MIN_INTERVAL_NS)
        self._attributor = TimeAttributor(StackReader(state, ledger, reporter.places), clocks)
        self._random = Random()  # The model may have seeded the shared generator.
        self._poll_lock = threading.Lock()  # The side thread polls too, in `catch_up`.
        self._last_sample_ns = 0
        self._earliest_sample_ns = 0  # A sample before this would exceed the CPU budget.
        self._planned_sample_ns = 0  # This is the next sample of batches that already have one.
        self._last_cost_ns = 0
        self._context_switches = 0  # This is the watchdog thread's count after its last poll.
        self._has_reported_error = False

    def enable(self) -> None:
        """Watch the batches that begin from now on, unless --profile-after-ms is 0."""
        if self._after_ns:
            self._attributor.reset_baseline(monotonic_ns())
            self.needs_waking = True
            self._reporter.soon(self._clocks.allow_preemption)

    def wake(self) -> None:
        """Ask for a poll at once, because a batch has begun that the sampler does not expect."""
        self.needs_waking = False
        self.due_ns = monotonic_ns()
        self._reporter.soon(self._run_now)

    def run_if_due(self) -> None:
        if monotonic_ns() >= self.due_ns:
            self._run_now()

    def catch_up(self) -> None:
        """Take an overdue sample on another thread, which got the GIL before the watchdog did.

        That thread is about to release the GIL, and the model may then leave the line that held it.
        """
        if monotonic_ns() - self.due_ns >= GIL_HELD_MIN_DELAY_NS:
            self._poll(GIL_HELD_MIN_CONTEXT_SWITCHES)
            self._reporter.soon(self.run_if_due)  # The watchdog must learn the new `due_ns`.

    def publish(self, call: WorkerCall) -> None:
        """Queue a call's profile for the gateway, if it has grown. Any thread may call this."""
        profile = call.profile
        if profile is None or call.profile_ended:
            return
        wall_ns = profile.wall_ns
        if wall_ns < _MIN_PUBLISHED_NS or wall_ns == profile.published_ns:
            return
        try:
            if event := profile.event(self._reporter.places):
                members = call.batch.calls.copy()
                ids = (c.id for c in members if c.profile is profile and not c.profile_ended)
                self._link.post(Profiled(tuple(ids), event))
        except Exception as error:  # The call must end all the same.
            self._reporter.report_bug(error)
        profile.published_ns = wall_ns

    def _run_now(self) -> None:
        self._poll(self._clocks.voluntary_context_switches() - self._context_switches)
        self._context_switches = self._clocks.voluntary_context_switches()

    def _poll(self, context_switches: int) -> None:
        """Sample the batches that have run long enough, and schedule the next poll.

        `context_switches` counts how often this thread has blocked since the last poll, which shows
        whether it had to wait for the GIL.
        """
        with self._poll_lock:
            now_ns = monotonic_ns()
            try:
                batches = self._state.open_batches()
                slow = [batch for batch in batches if now_ns - batch.begun_ns >= self._after_ns]
                if slow:
                    if now_ns >= min(map(self._next_sample_ns, slow)):
                        self._sample(slow, now_ns, context_switches)
                # An open batch may turn out slow, and so may the first after an idle spell. In a
                # gap in steady traffic the clocks are not read, since a later poll will read them.
                elif batches or not self._has_traffic(now_ns):
                    self._attributor.reset_baseline(now_ns)
                self._schedule_poll(now_ns)
            except Exception as error:  # A bug here must not cost the watchdog or the side thread.
                self.due_ns, self.needs_waking = now_ns + _RETRY_AFTER_ERROR_NS, False
                if not self._has_reported_error:  # A lasting fault would recur at every retry.
                    self._has_reported_error = True
                    self._reporter.report_bug(error)

    def _has_traffic(self, now_ns: int) -> bool:
        """Return whether any batch has begun within the last polling interval."""
        last_begun_ns: int = self._link.memory.begun[1]
        return now_ns - last_begun_ns < self._poll_interval_ns

    def _next_sample_ns(self, batch: WorkerBatch) -> int:
        """Return when a batch is next due to be sampled."""
        first_sample_ns = batch.begun_ns + self._after_ns
        if first_sample_ns > self._last_sample_ns:
            return max(first_sample_ns, self._earliest_sample_ns)
        return self._planned_sample_ns

    def _schedule_poll(self, now_ns: int) -> None:
        """Set `due_ns`, and set `needs_waking` if a new batch could not wait until then."""
        # A batch that begins now is not sampled before this, so it need not be seen sooner.
        horizon_ns = max(now_ns + self._poll_interval_ns, self._earliest_sample_ns)
        # This is set before the batches are read, so that none can begin unnoticed.
        self.needs_waking = True
        due_ns = min(map(self._next_sample_ns, self._state.open_batches()), default=NEVER)
        if self._has_traffic(now_ns):
            due_ns = min(due_ns, horizon_ns)  # This costs less than a wake for each batch.
        if due_ns <= horizon_ns:
            self.needs_waking = False
        self.due_ns = due_ns

    def _sample(self, batches: list[WorkerBatch], now_ns: int, context_switches: int) -> None:
        cpu_ns = self._clocks.own_cpu_ns()
        # A batch's first sample stands for one interval, since the time before that went unseen.
        unseen_ns = max(0, self._after_ns - _MIN_INTERVAL_NS)
        since = {batch: max(self._last_sample_ns, batch.begun_ns + unseen_ns) for batch in batches}
        samples = self._attributor.sample(since, min(now_ns, self.due_ns), now_ns, context_switches)
        for batch, sample in samples.items():
            self._add_to_profiles(batch, sample, since[batch])
        # The lesser of two costs is used, because the first sample runs with cold caches.
        cost_ns = self._clocks.own_cpu_ns() - cpu_ns
        shortest_ns = max(_MIN_INTERVAL_NS, _INTERVAL_PER_COST * min(cost_ns, self._last_cost_ns))
        self._last_cost_ns = cost_ns
        age_ns = now_ns - max(batch.begun_ns for batch in batches)
        interval_ns = max(shortest_ns, _interval_ns(age_ns))
        self._last_sample_ns, self._earliest_sample_ns = now_ns, now_ns + shortest_ns
        # The jitter keeps the samples from falling into step with a loop of the model's.
        self._planned_sample_ns = now_ns + int(interval_ns * self._random.uniform(1, 1.4))

    def _add_to_profiles(self, batch: WorkerBatch, sample: StackSample, since_ns: int) -> None:
        """Add a sample to the profiles of a batch's open calls, and publish those that are due."""
        calls = [call for call in batch.calls.copy() if not call.profile_ended]
        if not batch.executing:  # A rescheduled call is back in the gateway's queue.
            calls = [call for call in calls if not call.rescheduled]
        new = None  # The calls that have no profile yet will share one.
        for call in calls:
            if call.profile is None:
                call.profile = new = new or Profile(since_ns)
        for profile, call in {call.profile: call for call in calls if call.profile}.items():
            profile.is_shared |= len(batch.ids) > 1
            profile.add(sample)
            if profile.wall_ns >= max(_FIRST_INTERIM_NS, _INTERIM_GROWTH * profile.published_ns):
                self.publish(call)
        # A cancelled call gets this last sample, which may show the line that held the GIL.
        if cancelled := [call for call in calls if call.cancelled]:
            for call in cancelled:
                self.publish(call)
                call.profile_ended = True
            self._reporter.soon(self._link.flush)

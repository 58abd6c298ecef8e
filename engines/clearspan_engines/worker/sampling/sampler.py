"""Decides when to sample, adds each sample to the profiles of calls, and sends the profiles.

A quick batch does nothing for the sampler but read `needs_waking`. While batches keep coming, the
sampler looks once in each --profile-after-ms for one that has run that long. When they stop, it
sets `needs_waking` and asks for no more turns, so an idle worker does not wake for it.
"""

import sys
import threading
from random import Random
from time import monotonic_ns

from ...protocol.frames import Profiled
from ..ledger import Ledger
from ..link import Link
from ..profile import Profile, Sample
from ..reporter import Reporter
from ..state import WorkerBatch, WorkerCall, WorkerState
from .clocks import Clocks
from .probe import HELD_NS, HELD_SLEEPS, Probe
from .strands import StrandReader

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
        self._poll_ns = max(self._after_ns, _MIN_INTERVAL_NS)
        self._probe = Probe(StrandReader(state, ledger, reporter.places), clocks)
        self._random = Random()  # The model may have seeded the shared generator.
        self._turn = threading.Lock()
        # These are the last sample, the earliest that the next may be, and when it is planned.
        self._sampled_ns = self._allowed_ns = self._planned_ns = 0
        self._sleeps = self._cost_ns = 0

    def enable(self) -> None:
        """Watch the batches that begin from now on, unless --profile-after-ms is 0."""
        if self._after_ns:
            self._probe.rest(monotonic_ns())
            self.needs_waking = True
            self._reporter.soon(self._clocks.wake_promptly)

    def wake(self) -> None:
        """Ask for a turn at once, because a batch has begun that the sampler does not expect."""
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
        if monotonic_ns() - self.due_ns >= HELD_NS:
            self._take_turn(HELD_SLEEPS)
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
        self._take_turn(self._clocks.own_sleeps() - self._sleeps)
        self._sleeps = self._clocks.own_sleeps()

    def _take_turn(self, sleeps: int) -> None:
        """Sample the batches that are old enough, and plan the next turn.

        `sleeps` counts how often this thread has blocked since its last turn. Once was to wait for
        this turn, and any more were probably to wait for the GIL.
        """
        with self._turn:
            now_ns = monotonic_ns()
            try:
                batches = self._state.open_batches()
                old = [batch for batch in batches if now_ns - batch.begun_ns >= self._after_ns]
                if old and now_ns >= min(map(self._next_sample_ns, old)):
                    self._sample(old, now_ns, sleeps)
                elif not old:
                    self._probe.restore_switch_interval()
                    # Between quick batches a reading is of no use, since another turn follows.
                    if batches or not self._has_traffic(now_ns):
                        self._probe.rest(now_ns)
                self._plan(now_ns)
            except Exception as error:  # A bug here must not cost the watchdog or the side thread.
                self.due_ns, self.needs_waking = NEVER, False
                self._reporter.report_bug(error)

    def _has_traffic(self, now_ns: int) -> bool:
        last_begun_ns: int = self._link.memory.begun[1]
        return now_ns - last_begun_ns < self._poll_ns

    def _next_sample_ns(self, batch: WorkerBatch) -> int:
        ripe_ns = batch.begun_ns + self._after_ns
        return max(ripe_ns, self._allowed_ns) if ripe_ns > self._sampled_ns else self._planned_ns

    def _plan(self, now_ns: int) -> None:
        """Set `due_ns`, and set `needs_waking` if a new batch could not wait until then."""
        # A batch that begins now is not sampled before this, so it need not be seen sooner.
        horizon_ns = max(now_ns + self._poll_ns, self._allowed_ns)
        # This is set before the batches are read, so that none can begin unnoticed.
        self.needs_waking = True
        due_ns = min(map(self._next_sample_ns, self._state.open_batches()), default=NEVER)
        if self._has_traffic(now_ns):
            due_ns = min(due_ns, horizon_ns)  # This costs less than a wake for each batch.
        if due_ns <= horizon_ns:
            self.needs_waking = False
        self.due_ns = due_ns

    def _sample(self, batches: list[WorkerBatch], now_ns: int, sleeps: int) -> None:
        cpu_ns = self._clocks.own_cpu_ns()
        # A batch's first sample stands for one interval, since the time before that went unseen.
        unseen_ns = max(0, self._after_ns - _MIN_INTERVAL_NS)
        since = {batch: max(self._sampled_ns, batch.begun_ns + unseen_ns) for batch in batches}
        samples = self._probe.sample(since, min(now_ns, self.due_ns), now_ns, sleeps)
        for batch, sample in samples.items():
            self._add(batch, sample, since[batch])
        # The lesser of two costs is used, because the first sample runs with cold caches.
        last_cost_ns, self._cost_ns = self._cost_ns, self._clocks.own_cpu_ns() - cpu_ns
        shortest_ns = max(_MIN_INTERVAL_NS, _INTERVAL_PER_COST * min(last_cost_ns, self._cost_ns))
        age_ns = now_ns - max(batch.begun_ns for batch in batches)
        interval_ns = max(shortest_ns, _interval_ns(age_ns))
        self._sampled_ns, self._allowed_ns = now_ns, now_ns + shortest_ns
        # The jitter keeps the samples from falling into step with a loop of the model's.
        self._planned_ns = now_ns + int(interval_ns * self._random.uniform(1, 1.4))

    def _add(self, batch: WorkerBatch, sample: Sample, since_ns: int) -> None:
        calls = [call for call in batch.calls.copy() if not call.profile_ended]
        if not batch.executing:  # A rescheduled call is back in the gateway's queue.
            calls = [call for call in calls if not call.rescheduled]
        new = None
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

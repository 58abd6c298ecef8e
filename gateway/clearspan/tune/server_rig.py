"""The real `Rig`: captured requests as the load, on a private server."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial

import numpy as np

from ..replay.resend import ReplaySender
from ..replay.traffic import Case
from ..verify.judging import Judgement
from ..verify.outcomes import Outcome, run_cases
from .activity import ServerSample, model_activities
from .answers import AnswerRecord, describe_differences
from .clients import LoadCase, prepare_cases
from .knobs import KnobPlan
from .load import LoadRun, LoadTarget, steady_rate
from .pipeline import CapturedPipeline
from .plan_server import PlanServer
from .rig import Measurement, OutOfTimeError, PlanRefusedError

_MIN_PATIENCE_SECS = 4.0
_PATIENCE_IN_LATENCIES = 40  # A full batch may take as long as all of its requests one by one.


class ServerRig:
    """Measures plans, each for about `window_secs`. `record_answers` must be called first."""

    def __init__(
        self,
        plans: PlanServer,
        pipeline: CapturedPipeline,
        answers: AnswerRecord,
        window_secs: float,
    ) -> None:
        self._plans, self._pipeline, self._answers = plans, pipeline, answers
        self._window_secs = window_secs
        self._load_cases: list[LoadCase] = []
        self._patience_secs = _MIN_PATIENCE_SECS
        self.judgements: dict[KnobPlan, Judgement] = {}

    def now(self) -> float:
        return time.monotonic()

    def record_answers(self, cases: list[Case], secs: float, most_secs: float) -> None:
        self._patience_secs = max(_MIN_PATIENCE_SECS, most_secs)
        self._answers.record(cases, self.send, secs, most_secs)
        slowest_secs = max(self._answers.latencies_secs)
        self._patience_secs = max(_MIN_PATIENCE_SECS, _PATIENCE_IN_LATENCIES * slowest_secs)
        self._load_cases = prepare_cases(self._answers.cases, self._pipeline.version)

    def service_secs(self) -> float:
        """Return what a request has cost the busiest model so far, for each of its instances."""
        workers = self._plans.workers()
        totals = self._plans.sample(workers).totals
        busy_ns = (totals[name]["busy_ns"] / len(pids) for name, pids in workers.items() if pids)
        return max(busy_ns, default=0) / 1e9 / max(1, totals[self._pipeline.model]["calls"])

    def measure(self, plan: KnobPlan, concurrency: int) -> Measurement:
        plans, server, pipeline = self._plans, self._plans.server, self._pipeline
        plans.serve(plan)
        workers = plans.workers()
        addresses = server.http_address, server.grpc_address
        target = LoadTarget(*addresses, self._load_cases, self._patience_secs)
        run: LoadRun[ServerSample] = LoadRun(target, concurrency, plans.deadline)
        try:
            window = asyncio.run(run.run(self._window_secs, partial(plans.sample, workers)))
        except PlanRefusedError:
            plans.distrust(workers)
            raise
        plans.distrust(name for name, pids in plans.workers().items() if pids != workers.get(name))
        if not window.latencies_secs:
            raise PlanRefusedError(f"requests failed: {window.errors[0]}")
        before, after = window.samples
        p50_secs, p99_secs = np.percentile(window.latencies_secs, [50, 99]).tolist()
        counts = {name: len(pids) for name, pids in workers.items()}
        models = model_activities(
            before, after, pipeline.model, concurrency, counts, pipeline.callees
        )
        return Measurement(
            rate=steady_rate(window.success_times, after.time_secs - before.time_secs),
            p50_ns=p50_secs * 1e9,
            p99_ns=p99_secs * 1e9,
            error_share=len(window.errors) / window.answered,
            error=window.errors[0] if window.errors else "",
            memory_bytes=plans.memory_bytes(workers),
            models=models,
        )

    def check_answers(self, plan: KnobPlan, concurrency: int) -> str:
        self._plans.serve(plan)
        self.judgements[plan] = self._answers.check(self.send, concurrency)
        return describe_differences(self.judgements[plan])

    def check_live(self, original: KnobPlan, proposal: KnobPlan, concurrency: int) -> str:
        """Like `check_answers`, but switch between the plans, and so allow for noisy outputs."""

        def send_to(plan: KnobPlan, cases: Sequence[Case]) -> list[list[Outcome]]:
            self._plans.serve(plan)
            return self.send(cases, concurrency)

        sides = partial(send_to, original), partial(send_to, proposal)
        self.judgements[proposal] = self._answers.check_live(*sides, concurrency)
        return describe_differences(self.judgements[proposal])

    def send(self, cases: Sequence[Case], concurrency: int) -> list[list[Outcome]]:
        """Send cases to the plan that is being served, and keep their answers."""
        server, deadline, outcomes = self._plans.server, self._plans.deadline, []
        # The cases go a few rounds at a time, so that the deadline is noticed.
        for start in range(0, len(cases), 2 * concurrency):
            timeout_secs = min(self._patience_secs, deadline - self.now())
            if timeout_secs > 0:
                sender = ReplaySender(server.url, lambda: server.grpc_address, "", timeout_secs)
                outcomes += run_cases(
                    sender,
                    cases[start : start + 2 * concurrency],
                    version_of=lambda call: self._pipeline.version,
                    concurrency=concurrency,
                )
            if self.now() >= deadline:
                raise OutOfTimeError
        return outcomes

"""The stages of `clearspan tune`, and how they share the budget.

1. Start a private server, and record the answers and the speed of the present configs.
2. Search, until only the time for the last stage is left.
3. Confirm the best plan against the original.
"""

import math
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from clearspan_engines.findings.finding import name_list

from .. import wording
from ..detectors.cpu_quota import cpu_quota
from ..replay.differences import Tolerance
from ..replay.errors import ReplayError, without_trace
from ..replay.private_server import only_models, private_server
from ..replay.staging import staged_repository
from ..replay.traffic import CapturedTraffic
from .answers import AnswerRecord
from .config_files import ConfigFile, diff_root, with_knobs
from .confirmation import confirm, typical
from .knobs import KnobPlan
from .moves import SearchSpace
from .pipeline import CapturedPipeline, find_pipeline
from .plan_server import PlanServer
from .result import TuneResult
from .rig import Measurement, OutOfTimeError, PlanRefusedError
from .search import PlanSearch, TuneLimits, has_new_errors
from .server_rig import ServerRig

DEFAULT_CONCURRENCY = 32
_MIN_CONCURRENCY = 4
_DEFAULT_MAX_INSTANCES = 8
_CLOSING_SECS = 1.0  # This is kept back to stop the server and print.
_WINDOW_SECS = (0.6, 5.0)
# These are shares of the budget.
_WINDOW_SHARE = 1 / 90
_ONE_ROUND_SHARE = 1 / 25  # This is the longest that answering each client once should take.
_RECORDING_SHARE = 0.04
_MOST_RECORDING_SHARE = 0.25
_MIN_CONFIRMATION_SHARE = 0.2
# The confirmation gets at most this share of the time that is left when the search begins.
_MOST_RESERVE, _MOST_NOISY_RESERVE = 0.5, 0.7


@dataclass(frozen=True)
class TuneOptions:
    """The command's flags. None stands for a default that depends on the pipeline."""

    budget_secs: float
    limits: TuneLimits = field(default_factory=TuneLimits)
    tolerance: Tolerance = field(default_factory=Tolerance)
    repository: Path | None = None
    concurrency: int | None = None
    max_instances: int | None = None
    allow_remote: bool = False
    server_flags: Sequence[str] = ()


class Tuner:
    """One run of the command. `started` is when its budget began, by `time.monotonic`."""

    def __init__(
        self,
        traffic: CapturedTraffic,
        options: TuneOptions,
        started: float,
        on_progress: Callable[[str, float, float], None] = lambda activity, done, total: None,
    ) -> None:
        self._traffic, self._options, self._started = traffic, options, started
        self._on_progress = on_progress
        self._end = started + options.budget_secs - _CLOSING_SECS
        low, high = _WINDOW_SECS
        self._window_secs = min(high, max(low, options.budget_secs * _WINDOW_SHARE))
        self._answers = AnswerRecord(options.tolerance)
        self._result = TuneResult(traffic.model, notes=list(traffic.notes))

    def run(self) -> TuneResult:
        """Raises ReplayError if the present models cannot be measured."""
        pipeline = find_pipeline(self._traffic, self._options.repository)
        self._result.notes += pipeline.notes()
        try:
            with self._serving(pipeline) as plans:
                self._tune(plans, ServerRig(plans, pipeline, self._answers, self._window_secs))
        except OutOfTimeError:
            self._result.is_complete = False
        except PlanRefusedError as error:
            problem = without_trace(str(error))
            raise ReplayError(f"The present configs cannot be measured: {problem}") from None
        return self._result

    @contextmanager
    def _serving(self, pipeline: CapturedPipeline) -> Iterator[PlanServer]:
        if (remote := pipeline.with_engine("remote")) and not self._options.allow_remote:
            raise ReplayError(
                f"The load would also reach the server behind {name_list(remote)}, which may be a "
                "live one. Give --allow-remote to accept that, or tune a local step with --model."
            )
        with ExitStack() as stack:
            directories = pipeline.directories
            staged = stack.enter_context(staged_repository(directories, self._traffic.config_name))
            paths = {name: staged.config_file(name) for name in directories}
            self._files = {name: ConfigFile.read(paths[name]) for name in pipeline.editable(paths)}
            if not self._files:
                raise ReplayError(
                    f"`{pipeline.model}` has nothing to tune. That takes a Python, ONNX or PyTorch "
                    "model with a config file of its own."
                )
            self._result.root = diff_root(list(self._files.values()), list(directories.values()))
            self._show("Starting a private server")
            with _interrupted_at(self._end):
                flags = [*only_models(list(directories)), *self._options.server_flags]
                server = stack.enter_context(private_server(staged.path, flags))
            yield PlanServer(server, staged, self._files, self._end)

    def _tune(self, plans: PlanServer, rig: ServerRig) -> None:
        result, options = self._result, self._options
        self._show("Recording the present answers")
        shares = (_RECORDING_SHARE, _MOST_RECORDING_SHARE)
        rig.record_answers(self._traffic.cases, *(each * options.budget_secs for each in shares))
        result.requests = sum(map(len, self._answers.cases))
        result.left_out = self._answers.failed
        concurrency = result.concurrency = options.concurrency or self._default_concurrency(rig)
        cores = max(1, math.floor(min(len(os.sched_getaffinity(0)), cpu_quota()) + 0.5))
        result.original = result.proposal = plans.original

        self._show(f"Measuring the present configs with {wording.counted(concurrency, 'client')}")
        self._answers.learn_noise(rig.send, concurrency)
        max_instances = options.max_instances or max(_DEFAULT_MAX_INSTANCES, cores)
        if self._answers.depends_on_history(rig.send, plans.restart):
            max_instances = 1
            result.notes.append(
                "no instances are added, because the answers depend on earlier requests, and each "
                "instance would keep a state of its own"
            )
        space = SearchSpace(plans.models, concurrency, cores, max_instances)
        began = time.monotonic()
        baseline = result.baseline = result.before = rig.measure(space.original, concurrency)
        baseline_secs = time.monotonic() - began

        def show_trial(plan: KnobPlan) -> None:
            self._show(f"Trying {plan.describe(space.original)}")

        def search_deadline() -> float:
            # Two pairs take up to three reloads. A faster plan is no slower to measure.
            needed = 2 * baseline_secs + 3 * self._window_secs + 2.5 * plans.reload_secs
            # A small gain takes more pairs, and noisy outputs or a p99 limit take further runs.
            is_small = 1 < search.measurement_of(search.best).rate / baseline.rate < 2
            needed *= 2 if is_small or self._answers.unsteady or options.limits.p99_ns else 1
            reserve = max(needed, _MIN_CONFIRMATION_SHARE * options.budget_secs)
            most_share = _MOST_NOISY_RESERVE if self._answers.unsteady else _MOST_RESERVE
            reserve = min(reserve, most_share * (self._end - began))
            plans.deadline = self._end - 0.75 * reserve
            return self._end - reserve

        search = PlanSearch(rig, space, options.limits, baseline, show_trial)
        search.run(search_deadline)
        plans.deadline = self._end
        result.trials = list(search.trials.values())[1:]
        result.banned, result.is_complete = search.banned, search.is_complete
        if search.best == space.original:
            result.outcome = (
                "nothing_better" if result.trials or search.is_complete else "out_of_time"
            )
        elif self._confirm(rig, search.best, search.measurement_of(search.best)):
            result.outcome, result.proposal = "faster", search.best
            result.judgement = rig.judgements[search.best]
            result.notes += self._caveats(space, search.best)
            for name, file in self._files.items():
                if search.best[name] != space.original[name]:
                    text = with_knobs(file.text, plans.models[name], search.best[name])
                    result.texts[file] = text

    def _caveats(self, space: SearchSpace, proposal: KnobPlan) -> Iterator[str]:
        edits = list(proposal.edits_from(space.original))
        counts = {e.model: proposal[e.model].instances for e in edits if e.knob == "instances"}
        capped = [name for name, n in counts.items() if 1 < n == space.max_instances]
        if capped and space.max_instances < space.concurrency:
            yield f"a higher --max-instances may gain more for {name_list(capped)}"
        if any(e.knob == "dynamic_batching" for e in edits) and self._answers.are_all_alike():
            yield (
                "all the captured requests have the same answer, so a model that mixes up a "
                "batch's rows would pass; capture requests that differ"
            )

    def _default_concurrency(self, rig: ServerRig) -> int:
        """Take fewer clients for a slow pipeline, of which the budget could not measure many."""
        round_secs = _ONE_ROUND_SHARE * self._options.budget_secs
        affordable = round_secs / max(1e-6, rig.service_secs())
        clients = 2 ** round(math.log2(affordable))
        return int(min(DEFAULT_CONCURRENCY, max(_MIN_CONCURRENCY, clients)))

    def _confirm(self, rig: ServerRig, proposal: KnobPlan, found: Measurement) -> bool:
        """Return whether the proposal stands. If it does not, record why in the result."""
        result, original = self._result, self._result.original
        change = proposal.describe(original)
        self._show("Confirming the best settings against the present ones")
        try:
            concurrency = self._load_within_p99(rig, proposal, found)
            confirmation = confirm(rig, original, proposal, concurrency)
            if not confirmation.before:
                raise OutOfTimeError
            before, after = typical(confirmation.before), typical(confirmation.after)
            problem = self._options.limits.problem(after)
            if has_new_errors(after, before):
                problem = f"requests failed: {after.error}"
            if not (problem or confirmation.is_faster):
                problem = "a second measurement showed no clear gain"
            if not problem and self._answers.unsteady - {None}:
                problem = self._check_noisy_outputs(rig, proposal, concurrency)
        except PlanRefusedError as error:
            problem = str(error)
        if problem:
            result.outcome = "nothing_better"
            result.notes.append(f"the best trial ({change}) is not proposed, because {problem}")
            return False
        if concurrency != result.concurrency:
            result.notes.append(f"with {result.concurrency} clients, the p99 was over --max-p99")
        result.before, result.after, result.concurrency = before, after, concurrency
        result.pairs = len(confirmation.before)
        return True

    def _load_within_p99(self, rig: ServerRig, plan: KnobPlan, measurement: Measurement) -> int:
        """Lower the default load until a plan keeps to --max-p99, since clients queue in turn."""
        concurrency, limit_ns = self._result.concurrency, self._options.limits.p99_ns
        if limit_ns and not self._options.concurrency:
            while measurement.p99_ns > 0.9 * limit_ns and concurrency > 1:
                concurrency = max(1, int(concurrency * 0.8 * limit_ns / measurement.p99_ns))
                measurement = rig.measure(plan, concurrency)
        return concurrency

    def _check_noisy_outputs(self, rig: ServerRig, proposal: KnobPlan, concurrency: int) -> str:
        self._show("Verifying the outputs that vary from run to run")
        try:
            problem = rig.check_live(self._result.original, proposal, concurrency)
        except OutOfTimeError:
            change = proposal.describe(self._result.original)
            self._result.notes.append(
                f"the best trial ({change}) is not proposed, because some outputs vary from run to "
                "run, and there was no time to verify them"
            )
            raise
        names = name_list(sorted(filter(None, self._answers.unsteady)))
        self._result.notes.append(
            f"some outputs vary from run to run ({names}), and only a change beyond that noise "
            "would show; if a model keeps state between requests, check that the change suits it"
        )
        return problem

    def _show(self, activity: str) -> None:
        self._on_progress(activity, time.monotonic() - self._started, self._options.budget_secs)


@contextmanager
def _interrupted_at(deadline: float) -> Iterator[None]:
    """Raise OutOfTimeError in a wait that has no time-out of its own."""

    def interrupt(*_: object) -> None:
        raise OutOfTimeError

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, max(0.001, deadline - time.monotonic()))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)

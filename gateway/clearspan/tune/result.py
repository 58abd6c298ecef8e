"""What a run of tune found, and its JSON."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from .. import wording
from ..replay.errors import without_trace
from ..tracing.schema import SCHEMA, Document
from ..verify.judging import Judgement
from .config_files import ConfigFile, unified_diff
from .knobs import KnobEdit, KnobPlan, describe_change
from .moves import bottleneck
from .rig import Measurement
from .search import PlanTrial, TuneLimits

_NO_PLAN = KnobPlan(())
_MAX_REJECTIONS_NOTED = 3


@dataclass
class TuneResult:
    """Each stage fills in its part, so that a run that is cut short still has a result."""

    model: str
    notes: list[str]
    outcome: Literal["faster", "nothing_better", "out_of_time"] = "out_of_time"
    is_complete: bool = True
    concurrency: int = 0
    requests: int = 0
    left_out: int = 0
    original: KnobPlan = _NO_PLAN
    proposal: KnobPlan = _NO_PLAN
    baseline: Measurement | None = None  # This first measurement is what the search started from.
    before: Measurement | None = None
    after: Measurement | None = None
    pairs: int = 0
    judgement: Judgement | None = None
    trials: list[PlanTrial] = field(default_factory=list)
    banned: dict[KnobEdit, str] = field(default_factory=dict)
    texts: dict[ConfigFile, str] = field(default_factory=dict)  # These are the proposed configs.
    root: Path = Path()

    def document(self, limits: TuneLimits) -> Document:
        before, after, judgement = self.before, self.after, self.judgement
        return {
            "schema": SCHEMA,
            "model": self.model,
            "outcome": self.outcome,
            "speedup": round(after.rate / before.rate, 3) if before and after else 1.0,
            "diff": unified_diff(self.texts, self.root),
            "diff_root": str(self.root),
            "applied": False,
            "changes": list(self._changes()),
            "concurrency": self.concurrency or None,
            "requests": self.requests,
            "before": before and _figures(before),
            "after": after and _figures(after),
            "bottleneck": self.baseline and _bottleneck(self.baseline),
            "confirmations": self.pairs,
            "verify": judgement
            and {"compared": judgement.compared, "different": judgement.different},
            "complete": self.is_complete,
            "trials": [
                {"change": plan.describe(self.original), "rejected": without_trace(problem) or None}
                | (_figures(measurement) if measurement else {})
                for plan, measurement, problem in self.trials
            ],
            "notes": list(map(without_trace, (*self.notes, *self._further_notes(limits)))),
        }

    def _changes(self) -> Iterator[Document]:
        for model, knob in self.proposal.edits_from(self.original):
            before, after = (getattr(plan[model], knob) for plan in (self.original, self.proposal))
            words = describe_change(knob, before, after)
            yield {
                "model": model,
                "setting": knob,
                "before": before,
                "after": after,
                "message": words,
            }

    def _further_notes(self, limits: TuneLimits) -> Iterator[str]:
        if self.left_out:
            cases = wording.counted(self.left_out, "captured case")
            yield f"left out {cases} that failed, when captured or now"
        if self.before and self.before.error:
            share = wording.percent(self.before.error_share)
            yield f"under this load, {share} of requests fail as it is: {self.before.error}"
        if self.before and not self.after and (problem := limits.problem(self.before)):
            yield f"the pipeline breaks a limit as it is: {problem}"
        for (model, knob), problem in self.banned.items():
            yield f"a change of {knob} is not safe for `{model}`: {problem}"
        rejected = [t for t in self.trials if t.problem and not self._has_banned_edit(t.plan)]
        for trial in rejected[:_MAX_REJECTIONS_NOTED]:
            yield f"rejected ({trial.plan.describe(self.original)}): {trial.problem}"
        for change in self._changes():
            if change["setting"] == "queue_delay_us" and change["after"] > change["before"]:
                delay = wording.duration(change["after"] * 1000)
                yield f"under a light load, a call will wait up to {delay} for `{change['model']}`"
        for file in self.texts:
            if file.encoding != "utf-8":
                yield f"{file.path} is {file.encoding}, which patch cannot change; --apply can"

    def _has_banned_edit(self, plan: KnobPlan) -> bool:
        return not self.banned.keys().isdisjoint(plan.edits_from(self.original))


def _figures(measurement: Measurement) -> Document:
    return {
        "rate": round(measurement.rate, 3),
        "p50_ns": round(measurement.p50_ns),
        "p99_ns": round(measurement.p99_ns),
        "memory_bytes": measurement.memory_bytes,
    }


def _bottleneck(measurement: Measurement) -> Document | None:
    if not (name := bottleneck(measurement)):
        return None
    activity = asdict(measurement.models[name])
    rounded = {k: round(v) if k.endswith("_ns") else round(v, 3) for k, v in activity.items()}
    return {"model": name} | rounded

"""Makes an ensemble out of steps that are loaded, or says which step keeps it from loading."""

from collections.abc import Sequence

from clearspan_engines.findings.catalogue.configs import CONFIG_INVALID
from clearspan_engines.findings.catalogue.workers import STEP_UNAVAILABLE
from clearspan_engines.findings.finding import Fault, Finding

from ...models.ensemble.model import Ensemble, branching_nodes
from ...models.model import Model
from ...tracing.recorder import Recorder
from ...tracing.records import Record
from .. import fingerprint
from ..checks.connections import step_path
from ..checks.wiring import check_wiring, ensemble_cycle, missing_step, nodes_of
from ..model_source import ModelSource, raise_first_error, signature_of
from ..reader import read_model
from ..registry import Registry


def refuse_cycle(source: ModelSource, registry: Registry) -> None:
    """Raise Fault if ensembles contain each other, since their loads would wait for ever.

    This reads the steps' files, so call it off the event loop.
    """

    def follow(ensemble: ModelSource, chain: list[str]) -> None:
        for name in ensemble.step_names:
            if name in chain:
                raise Fault(ensemble_cycle(source, [*chain, name]))
            entry = registry.entries.get(name)
            if entry and entry.overridden and entry.source:
                follow(entry.source, [*chain, name])
            elif entry and (directories := entry.directories):
                follow(read_model(directories[0], source.options), [*chain, name])

    follow(source, [source.name])


def find_steps(source: ModelSource, registry: Registry) -> list[Model]:
    """Return the loaded model of each step. Raises Fault if one has none."""
    steps = []
    for position, step in enumerate(source.config.ensemble_scheduling.step):
        entry = registry.entries.get(step.model_name)
        if entry is None:
            raise Fault(missing_step(source, position, registry.entries, None))
        if not entry.models:
            raise Fault(_step_unavailable(source, position, entry.failure))
        model = entry.models.get("" if step.model_version == -1 else str(step.model_version))
        if model is None:
            served = [int(model.version) for model in entry.versions()]
            raise Fault(missing_step(source, position, registry.entries, served))
        steps.append(model)
    return steps


def assemble(
    source: ModelSource,
    steps: Sequence[Model],
    registry: Registry,
    recorder: Recorder,
    record: Record,
) -> list[Model]:
    """Make an ensemble for each version. This reports every wiring fault, and raises the first."""
    signatures = [step.signature for step in steps]
    inner = dict(enumerate(map(branching_nodes, steps)))
    findings = check_wiring(source, signatures, inner)
    decoupled = next((step for step in steps if step.signature.decoupled), None)
    if decoupled and source.config.response_cache.enable:
        name, hint = source.name, "remove `response_cache`"
        message = f"ensemble `{name}` streams through `{decoupled.name}`, so it cannot be cached"
        findings.append(source.finding(CONFIG_INVALID, ("response_cache",), message, hint))
    for finding in findings:
        recorder.report(finding, record)
    raise_first_error(findings)
    if decoupled or source.config.HasField("model_transaction_policy"):
        source.config.model_transaction_policy.decoupled = decoupled is not None
    nodes = nodes_of(source, signatures, inner)
    ensembles: list[Model] = []
    for version in source.versions:
        digest = fingerprint.digest(source, version)
        signature = signature_of(source, version)
        ensemble = Ensemble(signature, source.config, digest, recorder, nodes, registry.find)
        ensemble.stream_source = decoupled.stream_source if decoupled else source.name
        ensembles.append(ensemble)
    return ensembles


def _step_unavailable(source: ModelSource, position: int, cause: Finding | None) -> Finding:
    step = source.config.ensemble_scheduling.step[position].model_name
    lead = f"ensemble `{source.name}` cannot load, because its step `{step}`"
    path = step_path(position, "model_name")
    if cause is None:
        return source.finding(STEP_UNAVAILABLE, path, f"{lead} is not loaded", f"load `{step}`")
    # Through nested ensembles, the place, hint and traceback stay those of the first failure.
    finding = STEP_UNAVAILABLE(
        f"{lead} did not: {cause.context.get('root_message', cause.message)}",
        cause.hint,
        model=source.name,
        where=cause.context.get("where"),
        step=step,
        failed_model=cause.context.get("failed_model", step),
        cause=cause.context.get("cause", cause.code),
        root_message=cause.context.get("root_message", cause.message),
        declared_at=source.where(*path),
    )
    return finding.with_origin_of(cause)

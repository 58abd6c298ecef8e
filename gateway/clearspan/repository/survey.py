"""Checks whole repositories for `clearspan check`, without running any model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.signature import Signature

from ..models.ensemble.graph import Node, has_branches
from ..tracing.mutes import Mutes, as_muted
from .checks.code import check_code
from .checks.mutes import mute_rules
from .checks.padding import check_padding
from .checks.ragged import check_ragged
from .checks.wiring import check_wiring, ensemble_cycle, missing_step, nodes_of
from .inspection import files_to_inspect, inspect_files
from .layout import models_by_name
from .model_source import ModelSource, ReadOptions, signature_of
from .reader import complete, duplicate_model, read_model


@dataclass
class Survey:
    """The models of some repositories by name, each with its findings."""

    models: dict[str, ModelSource]
    # Each readable ensemble has its steps' signatures here, or None where files do not give one.
    steps: dict[str, list[Signature | None]] = field(default_factory=dict)
    # Each sound ensemble that has branches has its nodes here, for the ensembles around it.
    branching: dict[str, list[Node]] = field(default_factory=dict)
    # This maps each model file that could not be read against its config to the reason.
    uninspected: dict[str, str] = field(default_factory=dict)

    @property
    def findings(self) -> list[Finding]:
        """All the findings, in order of model and then of line."""
        return [
            finding
            for source in self.models.values()
            for finding in sorted(source.findings, key=_line)
        ]


def survey_repositories(repositories: Sequence[Path], options: ReadOptions) -> Survey:
    """Check repositories as one server would load them. Raises OSError if one cannot be listed."""
    survey = Survey({})
    for name, directories in models_by_name(repositories).items():
        source = survey.models[name] = read_model(directories[0], options)
        if len(directories) > 1:
            source.findings.insert(0, duplicate_model(name, directories))
    for source in survey.models.values():
        source.findings += check_code(source)
        _check_ensembles_under(survey, source)
    return survey


def inspect_model_files(survey: Survey, limit_secs: float) -> None:
    """Add what the ONNX and PyTorch files show, giving each at most `limit_secs`."""
    files = [file for source in survey.models.values() for file in files_to_inspect(source)]
    for file, result in zip(files, inspect_files(files, limit_secs), strict=True):
        source = survey.models[file.model]
        source.findings += result.findings
        if source.provisional and result.config is not None:
            completed, known = complete(source, result.config), {f.message for f in source.findings}
            found = (*check_padding(completed), *check_ragged(completed))
            source.findings += [finding for finding in found if finding.message not in known]
        if result.obstacle:
            survey.uninspected[file.where] = result.obstacle


def apply_mutes(survey: Survey) -> None:
    """Lower the warnings that each model's config mutes to `info`, as a server would."""
    for source in survey.models.values():
        mutes = Mutes(mute_rules(source))
        source.findings = [as_muted(f) if mutes.covers(f) else f for f in source.findings]


def _check_ensembles_under(survey: Survey, top: ModelSource) -> None:
    """Check `top` and the ensembles below it.

    Inner ensembles come first, since whether an ensemble streams depends on its steps.
    """
    chain = [top.name] if _is_unchecked(survey, top.name) else []
    while chain:
        source = survey.models[chain[-1]]
        names = source.step_names
        inner = next((n for n in names if n not in chain and _is_unchecked(survey, n)), None)
        if inner is not None:
            chain.append(inner)
            continue
        source.findings += [
            ensemble_cycle(source, chain[chain.index(name) :]) for name in names if name in chain
        ]
        _check_ensemble(survey, source)
        chain.pop()


def _is_unchecked(survey: Survey, name: str) -> bool:
    source = survey.models.get(name)
    is_ensemble = source is not None and source.engine == "ensemble" and source.readable
    return is_ensemble and name not in survey.steps


def _check_ensemble(survey: Survey, source: ModelSource) -> None:
    signatures: list[Signature | None] = []
    for position, step in enumerate(source.config.ensemble_scheduling.step):
        model = survey.models.get(step.model_name)
        signatures.append(_known_signature(survey, model) if model else None)
        if model is None:
            source.findings.append(missing_step(source, position, survey.models, None))
        # A model with no versions at all has a finding of its own.
        elif model.readable and model.versions and step.model_version not in (-1, *model.versions):
            source.findings.append(missing_step(source, position, survey.models, model.versions))
    if signatures:
        steps = enumerate(source.config.ensemble_scheduling.step)
        inner = {position: survey.branching.get(step.model_name, ()) for position, step in steps}
        source.findings += check_wiring(source, signatures, inner)
        if not source.failed and has_branches(nodes := nodes_of(source, signatures, inner)):
            survey.branching[source.name] = nodes
    survey.steps[source.name] = signatures


def _known_signature(survey: Survey, model: ModelSource) -> Signature | None:
    """Return a model's signature, or None if only loading it would tell."""
    if model.provisional or not model.readable or _is_unchecked(survey, model.name):
        return None
    signature = signature_of(model, max(model.versions, default=1))
    if model.name not in survey.steps:
        return signature
    streams = any(step and step.decoupled for step in survey.steps[model.name])
    return msgspec.structs.replace(signature, decoupled=streams)


def _line(finding: Finding) -> int:
    line = str(finding.context.get("where", "")).rpartition(":")[2]
    return int(line) if line.isdecimal() else 0

"""`load_model`: finds a model's folder, checks its config, and runs it for a `with` block."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from clearspan_engines.findings.finding import name_list, near_match

from ..repository import layout
from ..repository.checks.mutes import mute_rules
from ..repository.gpus import find_gpus
from ..repository.model_source import ModelSource, ReadOptions
from ..repository.reader import read_model
from .errors import FindingError
from .finding_log import FindingLog, distinct
from .loaded_model import LoadedModel
from .session import ModelSession
from .stand_ins import StandIn, StandIns


@contextmanager
def load_model(
    directory: str | os.PathLike[str],
    *,
    version: int | str | None = None,
    models: Mapping[str, StandIn] | None = None,
    allow: Iterable[str] = (),
    parameters: Mapping[str, object] | None = None,
) -> Iterator[LoadedModel]:
    """Run a Python model in this process, with the server's checks, until the block ends.

    `directory` is the model's folder, one of its version folders, or its `model.py`. `version` is
    by default the latest that the config serves. `models` has a function in place of each model
    that it calls. `allow` has the codes of findings that must not fail the test. `parameters`
    replaces or adds to the config's `parameters`.

    A finding raises FindingError: here, from the call that caused it, or if it comes late, from
    the next call or the end of the block.
    """
    __tracebackhide__ = True
    findings = FindingLog(allow)
    folder, version_in_path = _find_model(Path(directory))
    source = read_model(folder, ReadOptions(gpus=find_gpus()))
    _require_python(source)
    _set_parameters(source, parameters or {})
    _check_config(source, findings)
    chosen = _choose_version(source, version_in_path if version is None else version)
    stand_ins = StandIns(source.name, {} if models is None else models)
    session = ModelSession(source, chosen, stand_ins, findings)
    try:
        session.load()
        yield LoadedModel(session)
    except BaseException as error:
        # The test has failed already, but a late finding may well be the reason.
        if late := session.close(hurried=isinstance(error, KeyboardInterrupt)):
            error.add_note(f"\nModel `{source.name}` also had these findings:\n{late}")
        raise
    if late := session.close(hurried=False):
        raise late


def _find_model(path: Path) -> tuple[Path, str | None]:
    """Return the model's folder, and the version if the path leads into one."""
    path = Path(os.path.normpath(path.expanduser().absolute()))
    if not layout.exists(path):
        meant = near_match(path.name, layout.names_in(path.parent))
        advice = f"; did you mean `{meant}`?" if meant else ""
        raise FileNotFoundError(f"there is no model folder {path}{advice}")
    folder = path if path.is_dir() else path.parent
    if layout.looks_like_model(folder):
        return folder, None
    for inner in (folder, folder.parent):  # A model may be a package, in 1/model/.
        if inner.name in map(str, layout.versions_on_disk(inner.parent)):
            return inner.parent, inner.name
    return folder, None


def _require_python(source: ModelSource) -> None:
    if source.engine not in ("python", ""):  # With no engine, the config's own finding says why.
        kind = (
            "an ensemble"
            if source.engine == "ensemble"
            else f"a model of the {source.engine} engine"
        )
        raise ValueError(
            f"`{source.name}` is {kind}, and `load_model` runs only Python models; test it on a "
            "real server, with `clearspan.testing.serve_repository`"
        )


def _set_parameters(source: ModelSource, parameters: Mapping[str, object]) -> None:
    for key, value in parameters.items():
        text = str(value).lower() if isinstance(value, bool) else str(value)
        source.config.parameters[key].string_value = text
        # A finding about the old value, such as an unfilled placeholder, no longer holds.
        source.findings = [each for each in source.findings if each.context.get("field") != key]


def _check_config(source: ModelSource, findings: FindingLog) -> None:
    __tracebackhide__ = True
    findings.recorder.mutes.set_for_model(source.name, mute_rules(source))
    # The model runs under the test's interpreter, so its own environment need not have been built.
    environment = source.parameters.get("EXECUTION_ENV_PATH", "").rpartition("DIRECTORY/")[2]
    unused = f"{source.label}/{environment.lstrip('/')}"
    source.findings = [each for each in source.findings if each.context.get("file") != unused]
    for finding in source.findings:
        findings.recorder.report_alone(finding)
    # No model loads with an error in its config, even if the code is allowed.
    errors = [finding for finding in source.findings if finding.severity == "error"]
    if failures := distinct([*errors, *findings.take_late()]):
        raise FindingError(failures)


def _choose_version(source: ModelSource, version: int | str | None) -> int:
    if version is None:
        return source.versions[-1]
    on_disk = list(map(str, layout.versions_on_disk(source.directory)))
    if str(version) not in on_disk:
        raise ValueError(
            f"model `{source.name}` has no version {version!r}; it has {name_list(on_disk)}"
        )
    return int(version)

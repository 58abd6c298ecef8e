"""`clearspan check DIR...`: the faults of repositories, found without running any model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from ..parse_values import is_url
from .output import remark, show_json, terminal

if TYPE_CHECKING:
    from ..repository.survey import Survey

_LAYOUT_HINT = "A model repository holds a folder for each model, as in DIR/NAME/1/model.py."


def check(
    repositories: Annotated[
        list[str],
        typer.Argument(
            metavar="DIR...",
            help="The repositories that one server would load: folders, or s3://, gs:// and as:// "
            "URLs.",
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    graph: Annotated[bool, typer.Option("--graph", help="Draw each ensemble.")] = False,
    require_gpu: Annotated[
        bool, typer.Option("--require-gpu", help="With no GPU, refuse all but KIND_CPU models.")
    ] = False,
    model_config_name: Annotated[
        str, typer.Option(metavar="NAME", help="Prefer configs/NAME.pbtxt to config.pbtxt.")
    ] = "",
    inspect_secs: Annotated[
        float,
        typer.Option(
            min=0,
            max=86400,
            metavar="SECS",
            help="The time allowed for reading each ONNX or PyTorch file. With 0, none is opened.",
        ),
    ] = 60,
    model_cache_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            envvar="CLEARSPAN_MODEL_CACHE_DIR",
            help="Where models from object storage are kept. By default, where `serve` keeps them.",
        ),
    ] = None,
) -> None:
    """Find the faults in a model repository's files, without running any model.

    Exits with 1 if there are errors, and with 2 if DIR is not a model repository or cannot be read.
    """
    from ..repository.gpus import find_gpus
    from ..repository.model_source import ReadOptions
    from ..repository.survey import apply_mutes, inspect_model_files, survey_repositories

    options = ReadOptions(model_config_name, gpus=find_gpus(), require_gpu=require_gpu)
    directories = [Path(each) for each in repositories if not is_url(each)]
    try:
        for directory in directories:
            _require_repository(directory)
        with _downloaded(list(filter(is_url, repositories)), model_cache_dir) as copies:
            survey = survey_repositories([*directories, *copies], options)
            if inspect_secs:
                inspect_model_files(survey, inspect_secs)
    except OSError as error:
        _refuse(f"{error.filename} cannot be read: {error.strerror}.")
    if not survey.models:
        first = directories[0] if directories else repositories[0].partition("?")[0]
        _refuse(f"{first} holds no models. {_LAYOUT_HINT}")
    apply_mutes(survey)
    if as_json:
        _print_json(survey, graph)
    else:
        _print_text(survey, graph)
    if any(source.failed for source in survey.models.values()):
        raise typer.Exit(1)


@contextmanager
def _downloaded(urls: list[str], cache_dir: Path | None) -> Iterator[list[Path]]:
    """Yield local copies of the repositories in object storage, or exit with the reason."""
    from clearspan_engines.findings.finding import Fault

    with ExitStack() as stack:
        copies = []
        if urls:
            from .downloads import downloaded

            try:
                copies = stack.enter_context(downloaded(urls, cache_dir))
            except ValueError as error:
                _refuse(f"{error}.")
            except Fault as fault:
                _refuse(f"{fault}; {fault.finding.hint}.")
        yield copies


def _require_repository(directory: Path) -> None:
    """Exit with advice if `directory` is missing, is a file, or is one model's folder."""
    from ..repository import layout

    if not directory.exists():
        _refuse(f"{directory} does not exist. {_LAYOUT_HINT}")
    folder = directory if directory.is_dir() else directory.parent
    # A repository may have a stray config beside its models.
    holds_models = any(map(layout.looks_like_model, layout.model_directories(folder)))
    if layout.looks_like_model(folder) and not holds_models:
        what = "one model's folder" if directory.is_dir() else "a file of one model"
        holder = folder.resolve().parent if folder.name in ("", "..") else folder.parent
        _refuse(f"{directory} is {what}. Give its repository: clearspan check {holder}")
    if not directory.is_dir():
        _refuse(f"{directory} is not a folder. {_LAYOUT_HINT}")


def _refuse(sentence: str) -> NoReturn:
    remark(f"error: {sentence}")
    raise typer.Exit(2)


def _drawings(survey: "Survey") -> dict[str, list[str]]:
    from ..repository.drawing import draw_ensemble

    return {
        name: list(draw_ensemble(survey.models[name], steps))
        for name, steps in sorted(survey.steps.items())
    }


def _print_json(survey: "Survey", graph: bool) -> None:
    from ..analysis.documents import finding_document
    from ..tracing.schema import SCHEMA

    findings = [finding_document(finding, private=False) for finding in survey.findings]
    graphs = {"graphs": _drawings(survey)} if graph else {}
    uninspected = [{"file": file, "reason": why} for file, why in survey.uninspected.items()]
    show_json({"schema": SCHEMA, "findings": findings, "uninspected": uninspected, **graphs})


def _print_text(survey: "Survey", graph: bool) -> None:
    from rich.text import Text

    from ..render.terminal.finding import render_finding
    from ..text import printable

    blocks = []
    if graph:
        drawings = list(_drawings(survey).values()) or [["There is no ensemble to draw."]]
        blocks += [Text("\n".join(map(printable, lines))) for lines in drawings]
    blocks += map(render_finding, survey.findings)
    notes = [f"note: {file} was not inspected: {why}" for file, why in survey.uninspected.items()]
    if notes:
        blocks.append(Text("\n".join(map(printable, notes))))
    blocks.append(Text(printable(_summary(survey))))
    # The text is not wrapped, so that a caret stays under its column.
    terminal().print(Text("\n\n").join(blocks), soft_wrap=True)


def _summary(survey: "Survey") -> str:
    from clearspan_engines.findings.finding import name_list

    from ..wording import counted

    severities = [finding.severity for finding in survey.findings]
    counts = [
        counted(severities.count(kind), kind) for kind in ("error", "warning") if kind in severities
    ]
    summary = f"Checked {counted(len(survey.models), 'model')}: {', '.join(counts) or 'no faults'}."
    unknown = {
        step: None
        for name in survey.steps
        for step in survey.models[name].step_names
        if (model := survey.models.get(step)) and model.provisional and not model.failed
    }
    if unknown:
        summary += f" The tensors of {name_list(unknown)} are known, and checked, only at load."
    return summary

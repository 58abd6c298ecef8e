"""`clearspan check DIR`: the faults of a repository, found without running any model."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

if TYPE_CHECKING:
    from ..repository.survey import Survey

_JSON_SCHEMA = 1
_JSON_FIELDS = ("code", "severity", "message", "hint", "context")


def check(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The model repository.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    graph: Annotated[bool, typer.Option("--graph", help="Draw each ensemble.")] = False,
    require_gpu: Annotated[
        bool, typer.Option("--require-gpu", help="Make KIND_GPU an error if there is no GPU.")
    ] = False,
    model_config_name: Annotated[
        str, typer.Option(metavar="NAME", help="Prefer configs/NAME.pbtxt to config.pbtxt.")
    ] = "",
) -> None:
    """Find the faults in a model repository's files, without running any model.

    Exits with 1 if there are errors, and with 2 if DIR is not a model repository.
    """
    from ..repository.gpus import count_gpus
    from ..repository.source import ReadOptions
    from ..repository.survey import survey_repository

    options = ReadOptions(model_config_name, gpus=count_gpus(), require_gpu=require_gpu)
    try:
        _require_repository(directory)
        survey = survey_repository(directory, options)
    except OSError as error:
        _refuse(f"{directory} cannot be read: {error.strerror}.")
    if as_json:
        _print_json(survey, graph)
    else:
        _print_text(survey, graph)
    if any(source.failed for source in survey.models.values()):
        raise typer.Exit(1)


def _require_repository(directory: Path) -> None:
    from ..repository import layout

    shape = "A model repository holds a folder for each model, as in DIR/NAME/1/model.py."
    if not directory.exists():
        _refuse(f"{directory} does not exist. {shape}")
    folder = directory if directory.is_dir() else directory.parent
    # A repository may have a stray config beside its models.
    holds_models = any(map(layout.looks_like_model, layout.model_directories(folder)))
    if layout.looks_like_model(folder) and not holds_models:
        what = "one model's folder" if directory.is_dir() else "a file of one model"
        holder = folder.resolve().parent if folder.name in ("", "..") else folder.parent
        _refuse(f"{directory} is {what}. Give its repository: clearspan check {holder}")
    if not directory.is_dir():
        _refuse(f"{directory} is not a folder. {shape}")
    if not layout.model_directories(directory):
        _refuse(f"{directory} holds no models. {shape}")


def _refuse(sentence: str) -> NoReturn:
    from ..diagnosis.text import printable

    print(f"error: {printable(sentence)}", file=sys.stderr)
    raise typer.Exit(2)


def _drawings(survey: "Survey") -> dict[str, list[str]]:
    from ..repository.drawing import draw_ensemble

    return {
        name: list(draw_ensemble(survey.models[name], steps))
        for name, steps in sorted(survey.steps.items())
    }


def _print_json(survey: "Survey", graph: bool) -> None:
    findings = [{key: getattr(found, key) for key in _JSON_FIELDS} for found in survey.findings]
    graphs = {"graphs": _drawings(survey)} if graph else {}
    print(json.dumps({"schema": _JSON_SCHEMA, "findings": findings, **graphs}, indent=2))


def _print_text(survey: "Survey", graph: bool) -> None:
    from rich.console import Console
    from rich.text import Text

    from ..diagnosis.render import render_finding
    from ..diagnosis.text import printable

    blocks = []
    if graph:
        drawings = list(_drawings(survey).values()) or [["There is no ensemble to draw."]]
        blocks += [Text("\n".join(map(printable, lines))) for lines in drawings]
    blocks += map(render_finding, survey.findings)
    blocks.append(Text(printable(_summary(survey))))
    if hasattr(sys.stdout, "reconfigure"):  # an ASCII terminal cannot show every name
        sys.stdout.reconfigure(errors="backslashreplace")
    # The terminal wraps long lines, so that a pipe gets each message whole.
    Console(soft_wrap=True).print(Text("\n\n").join(blocks))


def _summary(survey: "Survey") -> str:
    from clearspan_engines.contract.findings import name_list

    severities = [finding.severity for finding in survey.findings]
    counts = [
        _counted(severities.count(kind), kind)
        for kind in ("error", "warning")
        if kind in severities
    ]
    summary = (
        f"Checked {_counted(len(survey.models), 'model')}: {', '.join(counts) or 'no faults'}."
    )
    unknown = {
        step.model_name: None
        for name in survey.steps
        for step in survey.models[name].config.ensemble_scheduling.step
        if (model := survey.models.get(step.model_name)) and model.provisional and not model.failed
    }
    if unknown:
        summary += f" The tensors of {name_list(unknown)} are known, and checked, only at load."
    return summary


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"

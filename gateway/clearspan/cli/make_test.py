"""`clearspan make-test ID`: writes a pytest case that reproduces a captured request."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from . import options
from .output import CommandError, show, show_json

if TYPE_CHECKING:
    from ..replay.reproduction import Reproduction


def make_test(
    id: options.Id,
    step: Annotated[
        str | None, typer.Option(metavar="NAME", help="Test this model. [default: the faulty]")
    ] = None,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="The .py file, or a folder for it."),
    ] = Path(),
    force: Annotated[bool, typer.Option("--force", help="Overwrite existing files.")] = False,
    model_repository: options.ModelRepository = None,
    url: options.Url = None,
    token: options.Token = None,
    state_dir: options.StateDir = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a pytest case that reproduces a captured request.

    For a failure, the test fails until the bug is fixed. For a healthy request, it checks that the
    outputs stay the same.
    """
    from ..render.terminal.captures import render_written_test
    from ..replay.lookup import find_capture
    from ..replay.reproduction import plan_reproduction
    from ..tracing.schema import SCHEMA
    from .open_reader import open_captures

    with open_captures(url, token, state_dir) as (reader, source):
        found = find_capture(reader, source, id)
        plan = plan_reproduction(found, reader, source, step, model_repository)
        try:
            test, data = _write(plan, output, force=force)
        except OSError as error:
            problem = error.strerror or error
            raise CommandError(f"Cannot write {error.filename or output}: {problem}.") from None
    document = {
        "schema": SCHEMA,
        "span_id": plan.capture.span_id,
        "model": plan.own.model,
        "fault": plan.fault or None,
        "test": str(test),
        "data": data and str(data),
        "served_models": plan.served,
        "command": f"pytest {shlex.quote(str(test))}",
        "notes": plan.notes,
    }
    if as_json:
        show_json(document)
    else:
        show(render_written_test(document))


def _write(plan: "Reproduction", output: Path, *, force: bool) -> tuple[Path, Path | None]:
    """Write the test, and its data if it has any. Return both paths."""
    from ..replay.npz import write_npz
    from ..replay.pytest_case import case_name, write_case

    test = output / f"{case_name(plan)}.py" if output.is_dir() or not output.suffix else output
    if test.suffix != ".py":
        raise CommandError(f"pytest runs only .py files, so it would not run {test}.")
    # The repository itself may be a link that is committed, so it is not followed.
    repository = Path(os.path.normpath(plan.repository.absolute()))
    repository = repository.parent.resolve() / repository.name
    case = write_case(plan, os.path.relpath(repository, test.parent.resolve()))
    data = test.with_suffix(".npz") if case.data else None
    for file in filter(None, (test, data)):
        if os.path.lexists(file) and not force:
            raise CommandError(f"{file} exists. Give --force to overwrite it, or another -o.")
    test.parent.mkdir(parents=True, exist_ok=True)
    if data:
        write_npz(data, case.data.items())
    test.write_text(case.source, encoding="utf-8")
    return test, data

"""`clearspan explain [CODE]`: what a finding's code means."""

from typing import Annotated

import typer

from . import options
from .output import CommandError, errors_as_sentences, show, show_json


def explain(
    code: Annotated[
        str | None,
        typer.Argument(
            metavar="[CODE]",
            help="A finding's code, such as byte_size_mismatch. [default: list them all]",
            autocompletion=options.complete_code,
        ),
    ] = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print the reference of all codes, as Markdown.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Say what a finding's code means."""
    from clearspan_engines.findings.catalogue import CATALOGUE
    from clearspan_engines.findings.finding import near_match

    from ..render.terminal import reference

    with errors_as_sentences():
        if markdown and (code or as_json):
            raise CommandError("--markdown prints every code, so it takes no CODE and no --json.")
        # It may have been copied from a headline, as in error[stall].
        name = (code or "").rpartition("[")[2].strip("]: ").lower().replace("-", "_")
        if code is not None and name not in CATALOGUE:
            near = near_match(name, CATALOGUE)
            advice = f"Did you mean `{near}`?" if near else "`clearspan explain` lists them all."
            raise CommandError(f"No finding has the code `{code}`. {advice}")
    if markdown:
        print(reference.reference_markdown(), end="")
    elif as_json:
        show_json(reference.code_document(CATALOGUE[name]) if code else reference.codes_document())
    else:
        show(reference.render_code(CATALOGUE[name]) if code else reference.render_codes())

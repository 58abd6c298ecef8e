"""Renders the catalogue of findings: for a terminal, as JSON, and as docs/findings.md."""

import textwrap

from clearspan_engines.findings.catalogue import AREAS
from clearspan_engines.findings.finding import Code

from ...tracing.schema import SCHEMA, Document
from .finding import code_label
from .page import SEVERITY_STYLES, TextPage, cell, styled

_MARKDOWN_COLUMNS = 100
_INTRODUCTION = """\
# Findings

A finding is one fault, blamed on its cause. Its code is spelled the same in the client's error, the
trace, the metrics and the log. `clearspan explain CODE` prints an entry of this page.

An **error** ends a request or a load, a **warning** lets it go on, and **info** is not a fault.
Each entry gives its code's usual severity.

This page is generated from the catalogue in `engines/clearspan_engines/findings/catalogue/`:

```sh
clearspan explain --markdown > docs/findings.md
```"""


def code_document(code: Code) -> Document:
    return {"schema": SCHEMA, **_entry(code)}


def codes_document() -> Document:
    return {"schema": SCHEMA, "codes": [_entry(code) for area in AREAS.values() for code in area]}


def _entry(code: Code) -> Document:
    return {
        "code": code.name,
        "severity": code.severity,
        "summary": code.summary,
        "explanation": code.explanation,
    }


def render_code(code: Code) -> TextPage:
    page = TextPage()
    label = code_label(code.severity, code.name)
    page.paragraph(label, (f": {code.summary}", "bold"), hang="  ")
    page.blank_line()
    page.paragraph(code.explanation)
    page.blank_line()
    page.row(("To find it: ", "dim"), f"clearspan traces --code {code.name}")
    return page


def render_codes() -> TextPage:
    page = TextPage()
    columns = max(len(code.name) for codes in AREAS.values() for code in codes)
    for title, codes in AREAS.items():
        page.heading(title)
        for code in codes:
            name = cell((code.name, SEVERITY_STYLES[code.severity]), columns)
            page.paragraph(code.summary, lead=styled("  ", name, "  "))
    return page


def reference_markdown() -> str:
    blocks = [_INTRODUCTION]
    for title, codes in AREAS.items():
        blocks.append(f"## {title}")
        for code in codes:
            entry = f"**{code.severity.capitalize()}.** {code.summary} {code.explanation}"
            wrapped = textwrap.fill(
                entry, _MARKDOWN_COLUMNS, break_long_words=False, break_on_hyphens=False
            )
            blocks += [f"### {code.name}", wrapped]
    return "\n\n".join(blocks) + "\n"

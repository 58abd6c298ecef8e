"""`clearspan explain`, and the reference page that it writes."""

import json
import os

from clearspan_engines.findings.catalogue import CATALOGUE
from e2e.cli.shelf import clearspan


def explain(*arguments):
    return clearspan("explain", *arguments, env=os.environ | {"COLUMNS": "1000"})


def test_a_code_is_explained_with_no_server():
    code = CATALOGUE["sender_dropped"]

    page = explain("error[sender_dropped]").stdout

    assert page.startswith(f"error[sender_dropped]: {code.summary}\n\n{code.explanation}\n")
    assert json.loads(explain(code.name, "--json").stdout)["explanation"] == code.explanation


def test_with_no_code_it_lists_them_all():
    listed = [line.split()[0] for line in explain().stdout.splitlines() if line.startswith("  ")]

    assert listed == list(CATALOGUE)


def test_a_misspelt_code_gets_its_near_match():
    result = explain("sender_droped")

    assert result.returncode == 1
    assert result.stderr.endswith("`sender_droped`. Did you mean `sender_dropped`?\n")

"""`clearspan findings`: everything that has gone wrong, grouped and counted."""

from . import options
from .output import remark, show, show_json


def findings(
    model: options.Model = "",
    code: options.Code = "",
    since: options.Since = None,
    local: options.Local = False,
    url: options.Url = None,
    token: options.Token = None,
    state_dir: options.StateDir = None,
    as_json: options.AsJson = False,
) -> None:
    """List what has gone wrong, grouped and counted.

    If servers share a Redis, this covers all of them.
    """
    from ..analysis.finding_groups import models_of
    from ..render.terminal.listings import render_findings
    from .open_reader import open_reader

    with open_reader(url, token, state_dir) as reader:
        document = reader.get("findings", local=local or None)
    for gap in document.get("incomplete", ()):
        remark(f"This list may be incomplete, because {gap}.")
    wanted = [
        finding
        for finding in document["findings"]
        if model in ("", *models_of(finding))
        and code in ("", finding["code"])
        and finding["last_ns"] >= (since or 0)
    ]
    if as_json:
        show_json(document | {"findings": wanted})
    elif wanted:
        show(render_findings(wanted, reader.flags, document.get("servers", ())))
    elif document["findings"]:
        show("No finding matches.")
    elif "incomplete" in document:
        show("Nothing has gone wrong on the servers that answered.")
    else:
        show("Nothing has gone wrong.")

"""`clearspan findings`: everything that has gone wrong, grouped and counted."""

from . import options
from .output import show, show_json


def findings(
    model: options.Model = "",
    code: options.Code = "",
    since: options.Since = None,
    url: options.Url = None,
    token: options.Token = None,
    state_dir: options.StateDir = None,
    as_json: options.AsJson = False,
) -> None:
    """List what has gone wrong, grouped and counted."""
    from ..render.terminal.listings import render_findings
    from .open_reader import open_reader

    with open_reader(url, token, state_dir) as reader:
        document = reader.get("findings")
    wanted = [
        finding
        for finding in document["findings"]
        if model in ("", finding["context"].get("model"), *_callers(finding["context"]))
        and code in ("", finding["code"])
        and finding["last_ns"] >= (since or 0)
    ]
    if as_json:
        show_json(document | {"findings": wanted})
    elif wanted:
        show(render_findings(wanted, reader.flags))
    else:
        show("No finding matches." if document["findings"] else "Nothing has gone wrong.")


def _callers(context: dict[str, object]) -> list[object]:
    path = context.get("call_path")
    return path if isinstance(path, list) else []

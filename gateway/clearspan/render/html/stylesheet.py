"""The CSS of the shared drawings."""

from functools import cache
from importlib.resources import files

_SHEETS = ("base.css", "graph.css", "request.css", "lanes.css")


@cache
def shared_css() -> str:
    folder = files(__package__) / "styles"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in _SHEETS)

"""Turns the listing of a model's prefix into its files. No path can leave the model's folder."""

from collections.abc import Iterable
from typing import NamedTuple

from .failures import unusable_key
from .urls import BucketUrl


class Revision(NamedTuple):
    """One state of an object. Every upload makes a new one."""

    size: int
    modified_secs: int
    etag: str


# This maps the path of each file, within its model's folder, to the object's revision.
Contents = dict[str, Revision]


def split_listing(
    url: BucketUrl, model: str, objects: Iterable[tuple[str, Revision]]
) -> tuple[Contents, list[str]]:
    """Return a model's files, and the paths of the objects with data that are also folders.

    Consoles make a folder by storing an object whose key ends in a slash, and obstore drops that
    slash. So an object with others below it is such a marker. One with none below it stays among
    the files, and only a request for it can tell. Raises Fault for a key that is no plain path.
    """
    root = url.key(model)
    found: Contents = {}
    for key, revision in objects:
        if key == root:
            continue
        path = key.removeprefix(f"{root}/")
        if path == key or "\0" in path or {"", ".", ".."} & set(path.split("/")):
            raise unusable_key(url, key, "would lie outside its model's folder")
        # A file and a folder's marker can be listed under one path. The larger is the file.
        found[path] = max(revision, found.get(path, revision))
    folders = {path[:at] for path in found for at, letter in enumerate(path) if letter == "/"}
    files = {path: revision for path, revision in found.items() if path not in folders}
    return files, sorted(path for path in found.keys() & folders if found[path].size)

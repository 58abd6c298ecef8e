"""Reads what `--candidate` or `--baseline` names: a folder, a version or a server."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from ..replay.errors import ReplayError
from ..repository import layout

_VERSION = re.compile(r"(?:(?P<model>[^/=]+)=)?(?P<version>\d{1,18})", re.ASCII)
# A text such as `pooling:2` is likelier to be a version, written in the wrong way, than a port.
_HOST_AND_PORT = re.compile(r"[^/\s]+:(?:80|\d{3,})/?", re.ASCII)
_SCHEMES = ("http", "https", "grpc", "grpcs")


@dataclass(frozen=True)
class FolderTarget:
    """A repository, one model's folder, or one version's."""

    path: Path


@dataclass(frozen=True)
class VersionTarget:
    """Another version of a model in the present repository."""

    model: str
    version: int


@dataclass(frozen=True)
class ServerTarget:
    """A running KServe v2 server."""

    url: str


Target = FolderTarget | VersionTarget | ServerTarget


def parse_target(text: str, model: str) -> Target:
    """Read a flag's value. A bare version is one of `model`. Raises ReplayError."""
    if "://" in text:
        return _server(text)
    if match := _VERSION.fullmatch(text):
        return VersionTarget(match["model"] or model, int(match["version"]))
    if text and layout.is_folder(Path(text)):
        return FolderTarget(Path(text))
    if _HOST_AND_PORT.fullmatch(text):
        return _server(f"http://{text}")
    what = "is a file" if text and layout.exists(Path(text)) else "does not exist"
    raise ReplayError(
        f"`{text}` {what}. Give the folder of a repository or a model, a version such as 2 or "
        "MODEL=2, or a server's URL."
    )


def _server(url: str) -> ServerTarget:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in _SCHEMES and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if "@" in url:  # The URL is shown in the report, so it must hold no secret.
        raise ReplayError("A server's URL cannot hold a user or a password. Give --api-key.")
    if not is_valid:
        raise ReplayError(f"`{url}` is not an address like http://HOST:8000 or grpc://HOST:8001.")
    return ServerTarget(f"{parts.scheme}://{parts.netloc}{parts.path}".rstrip("/"))

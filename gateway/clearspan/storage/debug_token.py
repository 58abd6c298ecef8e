"""The debug API's bearer token, in the place where both the server and the CLI look for it."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path


def token_path() -> Path:
    base = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    return Path(base, "clearspan", "debug-token")


def read_token() -> str:
    """Return the user's token, or "" if there is none that can be read."""
    try:
        return token_path().read_text().strip()
    except (OSError, UnicodeDecodeError):
        return ""


def ensure_token() -> str:
    """Return the user's token, which is made on first use. Raises OSError if it cannot be kept."""
    if token := read_token():
        return token
    path = token_path()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The file is written whole and then linked, so servers that start together agree on one token.
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # Its mode is 0600.
        draft.write(secrets.token_urlsafe(32) + "\n")
        draft.flush()
        with suppress(FileExistsError):
            os.link(draft.name, path)
    if token := read_token():
        return token
    raise OSError(f"{path} is empty or cannot be read")

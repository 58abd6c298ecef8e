"""What every reader offers. Each command imports this module, so it must stay cheap."""

from abc import ABC, abstractmethod
from typing import Any

from ..tracing.schema import Document

DEFAULT_URL = "http://127.0.0.1:8000"
# A ReadError has one of these codes when its cause is not a finding.
UNREACHABLE = "unreachable"
NEEDS_SERVER = "needs_server"


class ReadError(Exception):
    """Says in a sentence why there is no document. `code` is the finding's, if there is one."""

    def __init__(self, sentence: str, code: str = "") -> None:
        super().__init__(sentence)
        self.code = code


class Reader(ABC):
    """A source of the debug API's documents: a running server, or a state folder."""

    flags = ""  # A suggested command needs these flags in order to read from the same place.
    place = ""  # This is the server's address, or the folder.
    is_live = False

    @abstractmethod
    def get(self, path: str, **query: Any) -> Document:
        """Return the document at /debug/PATH, with `path` not yet quoted. Raises ReadError."""

    def poll(self, path: str, **query: Any) -> Document | None:
        """Like `get`, but return None while the server is down, so as to outlast a restart."""
        try:
            return self.get(path, **query)
        except ReadError as error:
            if error.code != UNREACHABLE:
                raise
            return None

    def trace(self, id: str) -> Document:
        if not id.strip():
            raise ReadError(
                "The ID is empty. `clearspan traces` lists recent ones.", "unknown_trace"
            )
        return self.get(f"traces/{id.strip()}")


def refusal(message: str, hint: str, code: str) -> ReadError:
    """Make a ReadError from a finding's message and hint, as two sentences."""
    sentences = (f"{text[0].upper()}{text[1:]}" for text in (message, hint) if text)
    return ReadError(" ".join(s if s.endswith("?") else f"{s}." for s in sentences), code)

"""Captured tensors: their format, and the file that keeps them apart from the traces.

The structs are encoded as maps, so a new field needs only a default.
"""

import re
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct, msgpack

from clearspan_engines.findings.catalogue.requests import UNKNOWN_TRACE
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.frames import Options
from clearspan_engines.protocol.tensors import Tensor, unpack_elements

from .blocks import StoreError

FORMAT_VERSION = 1
FILE_NAME = "captures.sqlite"

# A full auto-vacuum gives the pages of dropped captures back, so their values do not linger.
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
PRAGMA secure_delete = FAST;
PRAGMA synchronous = OFF;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS captures (
    id INTEGER PRIMARY KEY, span_id TEXT UNIQUE, failed INTEGER, data BLOB
);
CREATE INDEX IF NOT EXISTS captures_by_worth ON captures (failed, id);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
# These fields of an OpenAI reply are new each time, so a replay must not be judged by them.
_VOLATILE_FIELDS = re.compile(rb'"(?:id|item_id|call_id|created|\w+ed_at)":(?:"[^"]*"|\d+)')


class Answers(Struct):
    """A summary of a call's responses, which tells whether two calls got the same ones."""

    count: int = 0
    checksums: dict[str, int] = {}  # Each output has one checksum, over all responses.

    def add(self, outputs: Iterable[Tensor]) -> None:
        self.count += 1
        for tensor in outputs:
            if tensor.name == "openai_response" and tensor.datatype == "BYTES":
                # The pieces are one text, wherever it was cut.
                text = _VOLATILE_FIELDS.sub(b"", b"".join(unpack_elements(tensor.data)))
                self.checksums[tensor.name] = zlib.crc32(text, self.checksums.get(tensor.name, 0))
                continue
            layout = f"{tensor.datatype}{tensor.shape}".encode()
            so_far = zlib.crc32(layout, self.checksums.get(tensor.name, 0))
            self.checksums[tensor.name] = zlib.crc32(tensor.data, so_far)


class CapturedCall(Struct):
    """One call of one model, with all that is needed to make it again."""

    model: str
    version: str
    directory: str
    decoupled: bool
    inputs: list[Tensor]
    outputs: tuple[str, ...]
    options: Options
    answers: Answers
    start_ns: int  # This monotonic time puts the members of a batch in order.
    batch: int = 0
    mates: list[str] = []  # These are the root span IDs of the other requests in its batch.
    blamed: bool = False  # The call failed, or has a finding.


class Capture(Struct):
    """The captured calls of one request, which `clearspan replay` sends again."""

    span_id: str
    request: CapturedCall
    streaming: bool  # The client could take several responses.
    # This has one call for each model below the request: the first that was blamed, or else the
    # first.
    steps: dict[str, CapturedCall] = {}

    def calls(self) -> list[CapturedCall]:
        return [self.request, *self.steps.values()]


def decode_capture(data: bytes) -> Capture:
    try:
        return msgpack.decode(data, type=Capture)
    except msgspec.DecodeError as error:
        raise StoreError(f"the capture cannot be read: {error}") from error


def not_captured(span_id: str, mode: str = "") -> Finding:
    """Explain why a request has no capture. `mode` is the server's --capture, if known."""
    hint = "it was refused before its tensors were read, or --max-capture-bytes left no room"
    if mode in ("", "none"):
        hint = "tensor values are kept only by a server that has --capture failures or all"
    elif mode == "failures":
        hint = f"it was healthy, and only failures are captured; or {hint}"
    return UNKNOWN_TRACE(f"the inputs of request {span_id[:40]} were not captured", hint)


class CaptureStore:
    """The captures' SQLite file. Each use opens it anew, so it may be removed or replaced."""

    def __init__(self, state_dir: Path, max_bytes: int = 0) -> None:
        self._file = state_dir / FILE_NAME
        self.max_bytes = max_bytes

    def write(self, captures: Sequence[tuple[Capture, bool]]) -> None:
        """Store captures, each paired with whether it failed. Failures are dropped last."""
        with self._open(writing=True) as db:
            db.executescript(_SCHEMA)
            with db:
                db.execute("BEGIN IMMEDIATE")
                db.executemany(
                    "INSERT OR REPLACE INTO captures VALUES (NULL, ?, ?, ?)",
                    ((each.span_id, failed, msgpack.encode(each)) for each, failed in captures),
                )
                self._make_room(db)

    def read(self, span_id: str) -> bytes | None:
        """Return a request's encoded capture, or None if there is none."""
        if not self._file.is_file():
            return None
        with self._open(writing=False) as db:
            row = db.execute("SELECT data FROM captures WHERE span_id = ?", (span_id,)).fetchone()
            return bytes(row[0]) if row else None

    def _make_room(self, db: sqlite3.Connection) -> None:
        used = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, "
        used += "pragma_freelist_count, pragma_page_size"
        least_worth = "SELECT id FROM captures ORDER BY failed, id LIMIT 1"
        while db.execute(used).fetchone()[0] > self.max_bytes:
            if not db.execute(f"DELETE FROM captures WHERE id = ({least_worth})").rowcount:
                break

    @contextmanager
    def _open(self, *, writing: bool) -> Iterator[sqlite3.Connection]:
        try:
            if writing:
                self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    self._file.touch(mode=0o600, exist_ok=False)
            address = f"{self._file.resolve().as_uri()}?mode={'rw' if writing else 'ro'}"
            with closing(sqlite3.connect(address, timeout=5, isolation_level=None, uri=True)) as db:
                (version,) = db.execute("PRAGMA user_version").fetchone()
                if version > FORMAT_VERSION:
                    raise StoreError(
                        f"{FILE_NAME} has format version {version}, from a newer clearspan; "
                        f"this one reads {FORMAT_VERSION}"
                    )
                yield db
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"{FILE_NAME}: {error}") from error

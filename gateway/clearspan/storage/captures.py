"""Captured tensors: their format, and the file that keeps them apart from the traces.

The structs are encoded as maps. A new field needs only a default, and older releases skip it.
"""

import re
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path

import msgspec
from msgspec import Struct, msgpack

from clearspan_engines.findings.catalogue.requests import UNKNOWN_TRACE
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.frames import Options
from clearspan_engines.protocol.tensors import Tensor, unpack_elements

from .blocks import StoreError
from .sqlite_file import DamageError, is_damage

FORMAT_VERSION = 1
FILE_NAME = "captures.sqlite"
MAX_LISTED = 100_000  # A server encodes a list on its event loop.
_MIN_PREFIX_CHARS = 4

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


def checksums_of(responses: Iterable[Iterable[Tensor]]) -> dict[str, int]:
    """Return the checksums that a capture of these responses would have."""
    answers = Answers()
    for outputs in responses:
        answers.add(outputs)
    return answers.checksums


class SequencePlace(Struct):
    """Where a call stands among those that one model got in one sequence."""

    key: int  # Unlike the client's sequence ID, this is never used for another sequence.
    position: int  # This counts the calls before it, whether or not they were captured.
    previous: str = ""  # This is the root span ID of the request that made the call before it.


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
    # These are the models that led to this call, from the client's on. Older captures lack them.
    callers: tuple[str, ...] = ()
    sequence: SequencePlace | None = None
    error: str = ""  # This is the code of the finding that ended the call.
    cancelled: bool = False
    # These are the outputs of each response, unless `why_no_outputs` has a reason.
    responses: list[list[Tensor]] | None = None
    output_bytes: int = 0
    missed_responses: bool = False  # It was captured from the middle of its stream on.
    kept_in: str = ""  # In `Capture.shared`, this is the request whose capture has the tensors.

    @property
    def status(self) -> str:
        """Say how the call ended, in the words that a trace uses."""
        if self.error:
            return "cancelled" if self.cancelled else "error"
        if self.blamed:
            # An older capture has no `error` or `responses`, but a call that sent nothing failed.
            return "flagged" if self.answers.count or self.responses is not None else "error"
        return "ok"

    def why_no_outputs(self) -> str:
        """Say why the values of the outputs are unknown, or return "" if they were kept."""
        if self.responses is not None:
            return ""
        if self.missed_responses:
            return "the call was captured only from its first finding on; raise --capture-calls"
        if self.output_bytes:
            return "the outputs were over the server's --max-capture-output-bytes"
        return "the capture is from an older clearspan, which kept only checksums of outputs"


class Capture(Struct):
    """The captured calls of one request, which `clearspan replay` sends again."""

    span_id: str
    request: CapturedCall
    streaming: bool  # The client could take several responses.
    # This has one call for each model below the request: the first that was blamed, or else the
    # first.
    steps: dict[str, CapturedCall] = {}
    # These are the other calls of models that ran several times, as --capture-calls allows.
    repeats: list[CapturedCall] = []
    client: str = ""
    config_name: str = ""  # This is the server's --model-config-name.
    muted: list[str] = []  # These are the codes that the server's --mute covered for its models.
    omitted: dict[str, int] = {}  # This counts each model's calls beyond --capture-calls.
    # A call that a whole batch made is kept with one member. The others list it here, without its
    # tensors, once for each model.
    shared: list[CapturedCall] = []
    wall_ns: int = 0
    status: str = ""  # This is the request's outcome, as its trace has it.
    # With these, the capture can be found when its trace has aged out.
    trace_id: str = ""
    request_id: str = ""
    header_id: str = ""

    def calls(self) -> list[CapturedCall]:
        return [self.request, *self.steps.values(), *self.repeats]

    @property
    def is_complete(self) -> bool:
        """Say whether it has callers and outputs, which the first release did not keep."""
        return bool(self.status)

    @property
    def outcome(self) -> str:
        return self.status or _inferred_status(self.request)

    def calls_below(self, call: CapturedCall) -> list[CapturedCall]:
        """List the calls that `call`'s model led to, in order, with those kept by a batch mate.

        If the capture lacks callers, this is every call that began later.
        """
        others = sorted([*self.calls()[1:], *self.shared], key=lambda other: other.start_ns)
        if call is self.request:
            return others
        if self.is_complete:
            return [other for other in others if call.model in other.callers]
        return [other for other in others if other.start_ns > call.start_ns]


class CaptureSummary(Struct):
    """One line of a list of captures."""

    span_id: str
    model: str
    version: str
    steps: list[str]
    status: str
    client: str
    time_unix_ns: int | None
    bytes: int


class _CallOutline(Struct):
    model: str
    version: str
    options: Options
    decoupled: bool
    answers: Answers
    blamed: bool = False


class _CaptureOutline(Struct):
    """The fields of a `Capture` that a list needs. Decoding only these skips the tensors."""

    request: _CallOutline
    steps: dict[str, _CallOutline] = {}
    client: str = ""
    wall_ns: int = 0
    status: str = ""
    trace_id: str = ""
    request_id: str = ""
    header_id: str = ""


def _inferred_status(request: CapturedCall | _CallOutline) -> str:
    """Infer the outcome of a request that the first release captured, since it stored none."""
    if not request.blamed:
        return "ok"
    # A stream may have failed after its responses, but a call with a single answer has not.
    return "flagged" if request.answers.count and not request.decoupled else "error"


def decode_capture(data: bytes) -> Capture:
    try:
        return msgpack.decode(data, type=Capture)
    except (ValueError, msgspec.DecodeError) as error:
        raise StoreError(f"the capture cannot be read: {error}") from error


def _outlines(
    rows: Iterable[tuple[str, bytes]], model: str
) -> Iterator[tuple[CaptureSummary, _CaptureOutline]]:
    for span_id, data in rows:
        try:
            outline = msgpack.decode(data, type=_CaptureOutline)
        except (ValueError, TypeError, msgspec.DecodeError):
            continue  # One damaged capture must not hide the others.
        request = outline.request
        if model in ("", request.model, *outline.steps):
            summary = CaptureSummary(
                span_id,
                request.model,
                request.version,
                list(outline.steps),
                outline.status or _inferred_status(request),
                outline.client,
                outline.wall_ns or None,
                len(data),
            )
            yield summary, outline


def _named(
    found: Iterable[tuple[CaptureSummary, _CaptureOutline]], id: str
) -> list[CaptureSummary]:
    """Pick what an ID names, as for traces: a prefix only if nothing matches whole."""
    whole, by_prefix = [], []
    for summary, outline in found:
        hex_ids = summary.span_id, outline.trace_id
        given = outline.request.options.id, outline.request_id, outline.header_id
        if id.lower() in hex_ids or id in given:
            whole.append(summary)
        elif len(id) >= _MIN_PREFIX_CHARS and any(i.startswith(id.lower()) for i in hex_ids):
            by_prefix.append(summary)
    return sorted(whole or by_prefix, key=lambda summary: summary.status != "error")


def not_captured(span_id: str, mode: str = "") -> Finding:
    """Explain why a request has no capture. `mode` is the server's --capture, if known."""
    hint = "it was refused before its tensors were read, or --max-capture-bytes left no room"
    if mode in ("", "none"):
        hint = "tensor values are kept only by a server that has --capture failures, 5% or all"
    elif mode == "failures":
        hint = f"it was healthy, and only failures are captured; or {hint}"
    elif mode != "all":
        hint = f"it was healthy, and not among the {mode} that are sampled; or {hint}"
    return UNKNOWN_TRACE(f"the inputs of request {span_id[:40]} were not captured", hint)


def store_hint(error: StoreError) -> str:
    """Say what to do about an error from a server's `CaptureStore`."""
    if isinstance(error, DamageError):
        return f"move or delete {FILE_NAME}, and the server starts a new one with no restart"
    return "give --state-dir a folder that is writable and has room"


class CaptureStore:
    """The captures' SQLite file. Each use opens it anew, so it may be removed or replaced.

    It is not a `SqliteFile`, which would refuse it for having no application ID. That class also
    keeps freed pages and damaged files, where tensors' values would outlast their captures.
    """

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

    def summaries(self, model: str, limit: int, id: str = "") -> list[CaptureSummary]:
        """List the latest requests in which `model` took part, or all for "", newest first.

        With an `id`, list only those that it names, and the failed ones first.
        """
        if not self._file.is_file():
            return []
        # SQLite passes over other models' captures without the GIL, which the event loop needs.
        query = "SELECT span_id, data FROM captures "
        query += "WHERE instr(data, ?) AND (instr(data, ?) OR instr(data, ?)) ORDER BY id DESC"
        mention = msgpack.encode("model") + (msgpack.encode(model) if model else b"")
        needles = [mention, *(t.encode(errors="replace") or mention for t in (id, id.lower()))]
        with self._open(writing=False) as db, closing(db.execute(query, needles)) as rows:
            found = _outlines(rows, model)
            return list(islice(_named(found, id) if id else (each for each, _ in found), limit))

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
            if is_damage(error):
                raise DamageError(f"{FILE_NAME} is damaged: {error}") from error
            raise StoreError(f"{FILE_NAME}: {error}") from error

"""The history's stored form, and the interface of every store that holds it."""

import secrets
import zlib
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Protocol, TypeVar

from msgspec import DecodeError, Raw, Struct, msgpack

from ...tracing.changes import Change
from ..blocks import END_OF_TIME_NS
from .summaries import Counts, Reservoir, Samples, Series, Summary, Tallies, Tally

T = TypeVar("T")

FORMAT_VERSION = 1


class _EncodedCounts(Struct, array_like=True, gc=False):
    """This is `Counts`, without its ranges, and with each field's tallies still encoded."""

    requests: dict[str, Raw]
    calls: dict[str, dict[str, Raw]]
    parents: dict[str, str]


_COUNTS = msgpack.Decoder(Counts)
_ENCODED_COUNTS = msgpack.Decoder(_EncodedCounts)
_TALLIES_OF_FIELD = msgpack.Decoder(dict[str, Tally])
_SAMPLES = msgpack.Decoder(Samples)
_CHANGE = msgpack.Decoder(Change)
_NO_SAMPLES = Samples(Reservoir(0, []), Reservoir(0, []))


class RowLevel(IntEnum):
    """How long a period a row covers. Changes are rows too, at a level of their own."""

    SECONDS = 0
    MINUTE = 1
    TEN_MINUTES = 2
    HOUR = 3
    SIX_HOURS = 4
    CHANGE = 5


SUMMARY_LEVELS = tuple(level for level in RowLevel if level is not RowLevel.CHANGE)


class Head(Struct, array_like=True, gc=False, frozen=True):
    """What a store knows of a row without decoding it."""

    id: str  # This is random, so that writing a row again after a failure adds nothing.
    level: RowLevel
    series: Series
    first_ns: int
    last_ns: int
    models: str  # This has the `model_label` of each model that took part.


class Row(Struct, gc=False):
    """A summary or a change. The samples are apart, since `stats` has no need to read them."""

    head: Head
    body: bytes
    samples: bytes = b""

    @property
    def size(self) -> int:
        return len(self.head.models) + len(self.body) + len(self.samples)


@dataclass(frozen=True)
class RowFilter:
    """Which rows to read. A row that overlaps the interval is read whole."""

    levels: Sequence[RowLevel] = SUMMARY_LEVELS
    since_ns: int = 0
    until_ns: int = END_OF_TIME_NS
    model: str = ""
    with_samples: bool = True
    limit: int = 1_000_000  # A level with more rows than this gives only its oldest.

    @property
    def label(self) -> str:
        return model_label(self.model) if self.model else ""

    def admits(self, head: Head) -> bool:
        return (
            head.level in self.levels
            and head.last_ns >= self.since_ns
            and head.first_ns <= self.until_ns
            and self.label in head.models
        )


class HistoryStore(Protocol):
    """Holds rows under a size cap, and drops the oldest to keep it. It may raise StoreError."""

    def read(self, wanted: RowFilter) -> list[Row]: ...

    def write(self, rows: Sequence[Row], replacing: Sequence[Head] = ()) -> None:
        """Add rows and remove others, all at once.

        If one of the others is gone, another server has replaced it, and so nothing is done.
        """

    def close(self) -> None: ...


def model_label(model: str) -> str:
    """Set a name between characters that no folder's name holds, so that it matches only whole."""
    return f"/{model}/".encode(errors="replace").decode()


def summary_row(summary: Summary, level: RowLevel = RowLevel.SECONDS) -> Row:
    models = "".join(map(model_label, summary.models))
    head = Head(_new_id(), level, summary.series, summary.first_ns, summary.last_ns, models)
    return Row(head, _pack(summary.counts), _pack(summary.samples))


def change_row(change: Change) -> Row:
    series, at_ns = Series(change.server, change.model), change.wall_ns
    head = Head(_new_id(), RowLevel.CHANGE, series, at_ns, at_ns, model_label(change.model))
    return Row(head, _pack(change))


def summary_in(row: Row, fields: Container[str] | None = None) -> Summary | None:
    """Decode a summary. A damaged one gives None, so that it spoils no other.

    If `fields` is given, all other fields are left empty, which saves most of the work.
    """
    decode = _COUNTS.decode if fields is None else partial(_decode_fields, fields)
    counts = _unpack(decode, row.body)
    samples = _unpack(_SAMPLES.decode, row.samples) if row.samples else _NO_SAMPLES
    if counts is None or samples is None:
        return None
    return Summary(row.head.series, row.head.first_ns, row.head.last_ns, counts, samples)


def change_in(row: Row) -> Change | None:
    return _unpack(_CHANGE.decode, row.body)


def _decode_fields(fields: Container[str], encoded: bytes) -> Counts:
    def tallies(of: dict[str, Raw]) -> Tallies:
        return {
            key: _TALLIES_OF_FIELD.decode(raw) if key in fields else {} for key, raw in of.items()
        }

    counts = _ENCODED_COUNTS.decode(encoded)
    calls = {model: tallies(of_model) for model, of_model in counts.calls.items()}
    return Counts(tallies(counts.requests), calls, counts.parents)


def _new_id() -> str:
    return secrets.token_hex(8)


def _pack(value: Struct) -> bytes:
    return zlib.compress(msgpack.encode(value))


def _unpack(decode: Callable[[bytes], T], packed: bytes) -> T | None:
    try:
        return decode(zlib.decompress(packed))
    except (zlib.error, DecodeError, TypeError):  # A damaged SQLite row may hold any type.
        return None

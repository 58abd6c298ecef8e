"""Reduces finished requests to summaries.

`add` runs on the event loop for every request, and has a few microseconds. So it only finds the
request's *cell*, which holds those that agree in every field, and packs its times into a buffer.
`summaries` does the arithmetic later, with numpy and on another thread.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from clearspan_engines.findings.catalogue.requests import REQUEST_CANCELLED
from clearspan_engines.findings.finding import clip

from ...tracing.records import CLIENT_KINDS, Record, Step, TensorFact, TokenTotals
from ...tracing.token_totals import add_totals, is_charged, own_totals
from .loop_load import IDLE_LOOP, BusiestLoop
from .samples import MAX_NAME_CHARS, largest_inputs, sample_of, slots_freed_ns
from .sketch import Integers, bins_of, sketch_of
from .summaries import (
    INPUT_PREFIX,
    MAX_INPUT_FIELDS,
    OTHER,
    TOTAL,
    Counts,
    Reservoir,
    Samples,
    Series,
    Summary,
    Tallies,
    Tally,
    input_key,
    merge_tallies,
)
from .token_tally import TokenTally, pack_tokens, tally_tokens

SAMPLE_SIZE = 128
# Any gRPC client can claim to be a gateway, and each name would get a summary of its own.
_MAX_CALLERS = 64
_TIME_COLUMNS = 7
_pack_times = struct.Struct(f"{_TIME_COLUMNS}q").pack
_NO_STEP = Step(0, "", "", "", 0, (), [])
_SPAN_ID = attrgetter("span_id")


class _Fields(NamedTuple):
    """What the members of a cell share. `add` looks a cell up by a plain tuple of these."""

    model: str
    caller: str
    client: str
    ending: tuple[str, str] | None  # This is the status and the code, unless all went well.
    version: str
    instance: str
    batch_size: int | None
    inputs: tuple[TensorFact, ...]
    step: str = ""  # This names the called model, if the cell counts calls and not requests.
    repeats: int = 1  # Each member stands for this many calls, which a trace has folded.


class _Candidates:
    """The records that may end up in a sample: those whose span IDs are below `limit`."""

    __slots__ = ("limit", "records")

    def __init__(self) -> None:
        self.limit = "g"  # This is above every hexadecimal ID.
        self.records: list[Record] = []

    def offer(self, record: Record) -> None:
        self.records.append(record)
        if len(self.records) == 2 * SAMPLE_SIZE:
            self.records = self.lowest()
            self.limit = self.records[-1].span_id

    def lowest(self) -> list[Record]:
        return sorted(self.records, key=_SPAN_ID)[:SAMPLE_SIZE]


class _Cell:
    __slots__ = ("candidates", "fields", "times", "tokens")

    def __init__(self, fields: _Fields, candidates: _Candidates) -> None:
        self.fields, self.candidates, self.times = fields, candidates, bytearray()
        self.tokens = bytearray()  # This has a row only for the members that had tokens.


class _SeriesCells:
    """The cells of one series, and the candidates for its two samples."""

    def __init__(self) -> None:
        self.by_step: dict[str, list[_Cell]] = defaultdict(list)
        self.parents: dict[str, str] = {}
        self.succeeded, self.failed = _Candidates(), _Candidates()


class Collector:
    """Gathers the requests of one period."""

    def __init__(self, server: str, is_model: Callable[[str], bool]) -> None:
        """A name that `is_model` denies, such as a client's typo, gets no series of its own."""
        self._server = server
        self._is_model = is_model
        self._callers = {""}
        self._cells: dict[tuple[Any, ...], _Cell] = {}
        self._series: dict[Series, _SeriesCells] = defaultdict(_SeriesCells)

    @property
    def series_count(self) -> int:
        return len(self._series)

    def add(self, records: Iterable[Record]) -> None:
        """Count the clients' requests among these finished records."""
        cells = self._cells
        for record in records:
            if record.kind not in CLIENT_KINDS:
                continue
            step = record.steps[0] if record.steps else _NO_STEP
            key = (
                record.model,
                record.caller,
                record.client,
                _ending(record) if record.findings or record.error else None,
                step.version,
                step.instance,
                step.batch and step.batch.size,
                step.inputs,
            )
            cell = cells.get(key) or self._new_cell(key, record)
            freed_ns = step.returned_ns + step.output_ns
            if step.tokens:
                freed_ns = slots_freed_ns(step, step.end_ns or record.end_ns)
            cell.times += _pack_times(
                record.wall_ns,
                record.start_ns,
                record.end_ns,
                step.start_ns,
                step.begun_ns,
                freed_ns,
                step.end_ns,
            )
            if record.span_id < cell.candidates.limit:
                cell.candidates.offer(record)
            if (step.children or step.tokens or step.served_tokens) and (
                totals := self._add_within(step, record, True)
            ):
                cell.tokens += pack_tokens(totals, record.start_ns)

    def summaries(self, loop: BusiestLoop = IDLE_LOOP) -> list[Summary]:
        """Summarize each series. Nothing may be added from now on."""
        return [_summary(*entry, loop) for entry in self._series.items()]

    def _add_within(self, parent: Step, record: Record, has_tokens: bool) -> TokenTotals | None:
        """Count the calls below a step, and return the tokens of the step and of those calls.

        `has_tokens` is false if the tokens count toward another request.
        """
        found = own_totals(parent)
        for step in parent.children or ():
            end_ns = step.end_ns or record.end_ns
            key = (
                record.model,
                record.caller,
                record.client,
                _step_ending(step) if step.error or step.flagged else None,
                step.version,
                step.instance,
                step.batch and step.batch.size,
                step.inputs,
                step.model,
            )
            cell = self._cells.get(key) or self._new_cell(key, record, parent.model)
            start_ns, freed_ns = step.start_ns, step.returned_ns + step.output_ns
            if step.tokens:
                freed_ns = slots_freed_ns(step, end_ns)
            cell.times += _pack_times(
                0, start_ns, end_ns, start_ns, step.begun_ns, freed_ns, end_ns
            )
            if step.children or step.tokens or step.served_tokens:
                is_ours = has_tokens and is_charged(step, parent, record.span_id)
                if totals := self._add_within(step, record, is_ours):
                    cell.tokens += pack_tokens(totals, start_ns)
                    found = add_totals([found, totals])
        if parent.folds:
            found = add_totals([found, *self._add_folded_calls(parent, record, has_tokens)])
        return found if has_tokens else None

    def _add_folded_calls(
        self, parent: Step, record: Record, has_tokens: bool
    ) -> list[TokenTotals]:
        """Count the repeats that a trace has folded, as copies of one that it has kept.

        Their tokens are exact. This returns those that count toward the request.
        """
        kept = {step.model: step for step in parent.children or ()}
        found = []
        for fold in parent.folds or ():
            like = kept.get(fold.model, _NO_STEP)
            mean_ns = fold.total_ns // fold.count
            ran_ns = min(mean_ns, like.end_ns - like.begun_ns) if like.begun_ns else 0
            # The times are counted from 1, because a time of 0 means "never".
            end_ns = 1 + mean_ns
            times = _pack_times(0, 1, end_ns, 1, ran_ns and end_ns - ran_ns, end_ns, end_ns)
            shared = (like.version, like.instance, like.batch and like.batch.size, like.inputs)
            is_ours = has_tokens and is_charged(like, parent, record.span_id)
            tokens = fold.tokens if is_ours else None
            for ending, repeats in ((None, fold.count - fold.failed), (("error", ""), fold.failed)):
                key = (record.model, record.caller, record.client, ending, *shared, fold.model)
                if repeats:
                    cell = self._cells.get((*key, repeats))
                    cell = cell or self._new_cell((*key, repeats), record, parent.model)
                    cell.times += times
                    if tokens is not None:  # A fold does not say which of its repeats had them.
                        cell.tokens += pack_tokens(tokens, None)
                        found.append(tokens)
                        tokens = None
        return found

    def _new_cell(self, key: tuple[Any, ...], record: Record, parent: str = "") -> _Cell:
        fields = _Fields(*key)
        model = fields.model if record.steps or self._is_model(fields.model) else ""
        if fields.caller and len(self._callers) < _MAX_CALLERS:
            self._callers.add(fields.caller)
        caller = fields.caller if fields.caller in self._callers else OTHER
        series = self._series[Series(self._server, model, caller)]
        if parent:
            series.parents[fields.step] = parent
        cell = _Cell(fields, series.succeeded if record.error is None else series.failed)
        series.by_step[fields.step].append(cell)
        self._cells[key] = cell
        return cell


def _ending(record: Record) -> tuple[str, str] | None:
    faults = (finding for finding in record.findings or () if finding.severity != "info")
    cause = record.error or next(faults, None)
    return None if cause is None else (record.outcome, cause.code)


def _step_ending(step: Step) -> tuple[str, str]:
    if not step.error:
        return "flagged", ""
    return "cancelled" if step.error == REQUEST_CANCELLED.name else "error", step.error


def _summary(series: Series, cells: _SeriesCells, loop: BusiestLoop) -> Summary:
    tables = {step: _Table(of_step) for step, of_step in cells.by_step.items()}
    requests = tables.pop("")
    calls = {step: table.tallies() for step, table in tables.items()}
    counts = Counts(requests.tallies(), calls, cells.parents)
    statuses = counts.requests["status"]
    failed = sum(statuses[key].count for key in ("error", "cancelled") if key in statuses)
    succeeded = counts.requests[TOTAL][""].count - failed

    def reservoir(population: int, candidates: _Candidates) -> Reservoir:
        samples = (sample_of(record, loop) for record in candidates.lowest())
        return Reservoir.of(population, samples)

    samples = Samples(reservoir(succeeded, cells.succeeded), reservoir(failed, cells.failed))
    ends = requests.end_wall_ns
    return Summary(series, int(ends.min()), int(ends.max()), counts, samples)


class _Table:
    """The times of some cells as columns, with a row for each request or call."""

    def __init__(self, cells: Sequence[_Cell]) -> None:
        self._fields = [cell.fields for cell in cells]
        self._tokens = {index: cell.tokens for index, cell in enumerate(cells) if cell.tokens}
        times = np.frombuffer(b"".join([cell.times for cell in cells]), np.int64)
        wall, start, end, arrived, begun, freed, ended = times.reshape(-1, _TIME_COLUMNS).T
        rows = [len(cell.times) // (8 * _TIME_COLUMNS) for cell in cells]
        self._cell = np.repeat(np.arange(len(cells)), rows)
        self._repeats = self._of_rows([fields.repeats for fields in self._fields])
        self._failed = self._of_rows([(f.ending or ("",))[0] == "error" for f in self._fields])
        self._ran = begun != 0
        ended = np.where(ended != 0, ended, end)
        held = (np.where(freed != 0, freed, ended) - begun).clip(0) * self._ran
        self._busy_ns = held // self._of_rows([fields.batch_size or 1 for fields in self._fields])
        self._took_ns = end - start
        self._stages_ns = {"queue": begun - arrived, "execute": ended - begun}
        self.end_wall_ns = wall + self._took_ns

    def tallies(self) -> Tallies:
        members: dict[tuple[str, str], list[int]] = defaultdict(list)
        sizes: dict[tuple[str, str], int] = defaultdict(int)
        for index, fields in enumerate(self._fields):
            for group in _groups_of(fields):
                members[group].append(index)
            for fact in largest_inputs(fields.inputs, MAX_INPUT_FIELDS):
                group = (INPUT_PREFIX + fact[0], input_key(fact))
                members[group].append(index)
                sizes[group] = max(sizes[group], fact[3])
        tallies: Tallies = defaultdict(dict)
        starts = np.searchsorted(self._cell, np.arange(len(self._fields) + 1)).tolist()
        of_all = self._tally(slice(None), self._took_ns)
        for (field, key), cells in members.items():
            tally = of_all
            if len(cells) < len(self._fields):
                rows = np.concatenate([np.arange(starts[c], starts[c + 1]) for c in cells])
                tally = self._tally(rows, self._took_ns)
            totals = (tally.count, tally.errors, tally.total_ns, tally.busy_ns, tally.sketch)
            tallies[field][key] = Tally(*totals, sizes[field, key], self._tokens_of(cells))
        if self._ran.any():
            stages = self._stages_ns.items()
            tallies["stage"] = {name: self._tally(self._ran, ns.clip(0)) for name, ns in stages}
            tallies["stage"]["execute"].tokens = self._tokens_of(self._tokens)
        return merge_tallies([tallies])

    def _tally(self, rows: Any, durations_ns: Integers) -> Tally:
        repeats, durations_ns = self._repeats[rows], durations_ns[rows]
        return Tally(
            int(repeats.sum()),
            int(repeats @ self._failed[rows]),
            int(repeats @ durations_ns),
            int(repeats @ self._busy_ns[rows]),
            sketch_of(bins_of(durations_ns), repeats),
        )

    def _tokens_of(self, cells: Iterable[int]) -> TokenTally | None:
        if not self._tokens:
            return None
        return tally_tokens(b"".join([self._tokens.get(index, b"") for index in cells]))

    def _of_rows(self, of_cells: Sequence[int]) -> Integers:
        return np.array(of_cells, np.int64)[self._cell]


def _groups_of(fields: _Fields) -> Iterator[tuple[str, str]]:
    """Yield each field other than the inputs, with the key that a cell has in it."""
    status, code = fields.ending or ("ok", "")
    yield from ((TOTAL, ""), ("status", status), ("code", code))
    yield "client", clip(fields.client, MAX_NAME_CHARS)
    if fields.version:
        yield "version", fields.version
    if fields.instance:
        yield "instance", fields.instance
    if fields.batch_size:
        yield "batch_size", str(fields.batch_size)

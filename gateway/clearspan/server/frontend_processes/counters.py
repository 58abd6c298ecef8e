"""The counts behind the limits that hold for all of a server's processes together.

They are a table in shared memory, with a row for each process and a column for each count. A
process writes only its own row, so no lock is needed, and one that dies leaves nothing half done.
Two processes can both take the last room at the same instant, so a limit can be passed by one
request, or one connection, for each front end.
"""

import mmap
from collections.abc import Callable, Container, Mapping

from ...frontends.admission import Budget, ByteCounts
from ...settings import Settings
from ...transport.connections import SiblingTrackers

SCHEDULER_ROW = 0
# The bytes of any further model names are counted by each process for itself.
MAX_COUNTED_MODELS = 1 << 14
_PORTS = ("http", "grpc")
_PORT_COLUMNS = 3
_BYTE_COLUMNS = 3  # A budget has this many counts, each in all and for every model.
_FIRST_BYTE_COLUMN = len(_PORTS) * _PORT_COLUMNS


class CounterTable:
    """One process's view of the table."""

    def __init__(self, descriptor: int, rows: int, row: int) -> None:
        self._rows, self._row = rows, row
        columns = _FIRST_BYTE_COLUMN + _BYTE_COLUMNS * (1 + MAX_COUNTED_MODELS)
        self._cells = memoryview(mmap.mmap(descriptor, 8 * rows * columns)).cast("q")

    def add(self, column: int, amount: int) -> None:
        self._cells[column * self._rows + self._row] += amount

    def set(self, column: int, value: int) -> None:
        self._cells[column * self._rows + self._row] = value

    def of_row(self, column: int, row: int) -> int:
        return self._cells[column * self._rows + row]

    def total(self, column: int) -> int:
        start = column * self._rows
        return sum(self._cells[start : start + self._rows])

    def others(self, column: int) -> int:
        return self.total(column) - self.of_row(column, self._row)

    def clear_row(self, row: int, model_count: int) -> None:
        """Forget all that a dead process held."""
        for column in range(_FIRST_BYTE_COLUMN + _BYTE_COLUMNS * (1 + model_count)):
            self._cells[column * self._rows + row] = 0


class PortCounters(SiblingTrackers):
    """Counts one port's connections."""

    def __init__(self, table: CounterTable, port: str) -> None:
        self._table = table
        first = _PORTS.index(port) * _PORT_COLUMNS
        self._admitted, self._turned_away, self._received = range(first, first + _PORT_COLUMNS)

    def admitted(self) -> int:
        return self._table.others(self._admitted)

    def turned_away(self) -> int:
        return self._table.others(self._turned_away)

    def tell_admitted(self, count: int) -> None:
        self._table.set(self._admitted, count)

    def tell_turned_away(self) -> None:
        self._table.add(self._turned_away, 1)

    def tell_received(self) -> None:
        """Note that one more of the scheduler's connections has arrived in this process."""
        self._table.add(self._received, 1)

    def load_of(self, row: int, sent: int) -> int:
        """Count a front end's connections, with those of the `sent` that are still on their way."""
        of_row = self._table.of_row
        return of_row(self._admitted, row) + sent - of_row(self._received, row)


class SharedByteCounts:
    """One count of a budget, summed over all processes. `numbers` has each model's number."""

    def __init__(self, table: CounterTable, kind: int, numbers: Mapping[str, int]) -> None:
        self._table, self._numbers = table, numbers
        self._total_column = _FIRST_BYTE_COLUMN + kind
        self._own = ByteCounts()

    @property
    def total(self) -> int:
        return self._table.total(self._total_column)

    def add(self, model: str, size: int) -> None:
        self._own.add(model, size)
        self._table.set(self._total_column, self._own.total)
        if number := self._numbers.get(model):
            self._table.set(self._total_column + number * _BYTE_COLUMNS, self._own.of(model))

    def of(self, model: str) -> int:
        number = self._numbers.get(model)
        others = self._table.others(self._total_column + number * _BYTE_COLUMNS) if number else 0
        return self._own.of(model) + others


class SharedBudget(Budget):
    """The budget of a server that has front-end processes."""

    def __init__(
        self,
        settings: Settings,
        models: Container[str],
        table: CounterTable,
        numbers: Mapping[str, int],
    ) -> None:
        super().__init__(settings, models)
        self.in_flight, self.slot_waits, self.answers = (
            SharedByteCounts(table, kind, numbers) for kind in range(_BYTE_COLUMNS)
        )

    def release_answer(self, model: str, size: int) -> None:
        # Other processes change the counts meanwhile, so none can tell which release made room.
        self.answers.add(model, -size)
        self.resume_queues()


class FrontendBudget(SharedBudget):
    """A front-end process's view of the budget. The queues are in the scheduler."""

    on_room: Callable[[], None]

    def resume_queues(self) -> None:
        self.on_room()

    def move_to_slot_waits(self, model: str, size: int) -> None:
        """Do nothing, because the scheduler has moved the bytes in its own row."""

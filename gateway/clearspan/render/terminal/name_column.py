"""A column of servers' or clients' names, which a table has only when there are names to show."""

from collections.abc import Iterable

from rich.text import Text

from .page import Piece, cell, styled

_MIN_COLUMNS = len("SERVER")
_SHARE_OF_WIDTH = 1 / 6
_GAP_COLUMNS = 2


class NameColumn:
    """Sized for `names`, and absent if they are all empty. With no table width, nothing is cut."""

    def __init__(self, names: Iterable[str], table_width: int | None) -> None:
        longest = max((styled(name).cell_len for name in names), default=0)
        self._truncates = table_width is not None
        if table_width is not None:
            longest = min(longest, int(table_width * _SHARE_OF_WIDTH))
        self._columns = longest and max(_MIN_COLUMNS, longest)
        # This is what the column takes from the table, with the gap that follows it.
        self.room = self._columns and self._columns + _GAP_COLUMNS

    def cells(self, name: Piece) -> list[Text]:
        """Return the name's cell, or no cell if the column is absent."""
        if not self._columns:
            return []
        text = styled(name)
        if not self._truncates:
            return [cell(text, max(self._columns, text.cell_len))]
        # The servers of a fleet differ in the last part of their names, so the start is cut.
        if len(text) > self._columns:
            text = styled("…", text[1 - self._columns :])
        return [cell(text, self._columns)]

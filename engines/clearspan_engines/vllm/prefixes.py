"""Remembers how recent prompts began, to tell a missed prefix cache from a new prompt."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence

_MAX_PREFIXES = 16_384


class RecentPrefixes:
    """Keeps the hashes of prompts' first 1, 2, 4, 8, ... blocks of tokens.

    The cache holds whole blocks only. Doubling keeps a long prompt's hashes few, at the price that
    a repeat may be up to twice as long as is reported.
    """

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._hashes: OrderedDict[int, None] = OrderedDict()

    def longest_repeat(self, tokens: Sequence[int], scope: Hashable) -> int:
        """Count the leading tokens that a remembered prompt of the same `scope` began with too."""
        prefixes = self._prefixes(tokens, scope)
        return max((length for length, key in prefixes if key in self._hashes), default=0)

    def remember(self, tokens: Sequence[int], scope: Hashable) -> None:
        for _, key in self._prefixes(tokens, scope):
            self._hashes[key] = None
            self._hashes.move_to_end(key)
        while len(self._hashes) > _MAX_PREFIXES:
            self._hashes.popitem(last=False)

    def _prefixes(self, tokens: Sequence[int], scope: Hashable) -> Iterator[tuple[int, int]]:
        key, start, stop = hash(scope), 0, self._block_size
        while stop < len(tokens):  # The last token is always computed, so it is never cached.
            key = hash((key, *tokens[start:stop]))
            yield stop, key
            start, stop = stop, 2 * stop

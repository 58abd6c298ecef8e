"""Measures and wraps text for SVG, which does neither itself.

The reader's fonts are unknown, so each width is an estimate that errs on the wide side.
"""

import re
from unicodedata import east_asian_width

from ...text import printable

_MONOSPACE_EM = 0.61
_NARROW_LETTERS = frozenset(" .,:;'!|()[]/·fijlrt-")
_WIDE_LETTERS = frozenset("mwMW%@…")
_AFTER_SEPARATOR = re.compile(r"(?<=[ _/.,-])")


def text_width(text: str, font_px: float, *, monospace: bool = False) -> float:
    return font_px * sum(_width_em(letter, monospace) for letter in printable(text))


def wrap(text: str, columns: int) -> list[str]:
    """Wrap text to `columns`, preferably after a space or punctuation. No character is dropped."""
    lines = [""]
    for word in _AFTER_SEPARATOR.split(printable(text)):
        for start in range(0, len(word), columns):
            piece = word[start : start + columns]
            if len(lines[-1]) + len(piece) > columns:
                lines.append("")
            lines[-1] += piece
    return lines


def _width_em(letter: str, monospace: bool) -> float:
    if east_asian_width(letter) in "WF":
        return 2 * _MONOSPACE_EM
    if monospace:
        return _MONOSPACE_EM
    if letter in _NARROW_LETTERS:
        return 0.4
    return 1 if letter in _WIDE_LETTERS else 0.78 if letter.isupper() else 0.64

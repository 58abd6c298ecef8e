"""Keeps users' text from acting on a terminal, a header or a log."""

import unicodedata

# These are controls, invisible formatting (such as bidi overrides), surrogates and line separators.
_HIDDEN_CATEGORIES = {"Cc", "Cf", "Cs", "Zl", "Zp"}
# Joiners are ordinary spelling in Persian, in Indic scripts and in emoji.
_JOINERS = "\u200c\u200d"


def printable(text: str) -> str:
    """Turn whatever could act on a terminal, or hide in it, into a visible escape."""
    if text.isprintable():
        return text
    return "".join(
        character.encode("unicode_escape").decode()
        if unicodedata.category(character) in _HIDDEN_CATEGORIES and character not in _JOINERS
        else character
        for character in text
    )

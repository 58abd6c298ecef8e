"""Splits a config file into tokens that know their line and column."""

import codecs
import re
from typing import NamedTuple

# This maps each opening bracket to the one that closes it.
CLOSERS = {"{": "}", "<": ">", "[": "]"}
_TOKEN = re.compile(
    r"""
      (?P<blank>[\s\ufeff\u200b]+|\#[^\n]*)
    | (?P<foreign_comment>//[^\n]*|/\*(?s:.*?)(?:\*/|\Z))
    | (?P<placeholder>\$\{[^}\n]{0,200}\}|\$\([^)\n]{0,200}\)|\$[A-Za-z_]\w*
        |\{\{[^{}:\n]{1,200}\}\})
    | (?P<string>"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')
    | (?P<open_string>["'][^\n]*)
    | (?P<word>[\w.]+(?:(?<=[\d.][eE])[+-]\w+)?)
    | (?P<mark>.)
    """,
    re.VERBOSE,
)


class Token(NamedTuple):
    """A word, string or mark of a config. `str` gives it as messages quote it."""

    kind: str  # This is the name of a group in _TOKEN, or "end".
    text: str
    line: int
    column: int

    def __str__(self) -> str:
        if self.kind == "end":
            return "the end of the file"
        return f"`{self.text if len(self.text) <= 60 else self.text[:57] + '...'}`"


def decode(data: bytes) -> str:
    """Decode a file, with plain line ends. Invalid UTF-8 is kept, since a comment may hold it."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        text = data.decode("utf-32", errors="replace")
    # PowerShell's `>` writes UTF-16.
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        text = data.decode("utf-8-sig", errors="surrogateescape")
    return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")


def tokenize(text: str) -> list[Token]:
    """Return every token but blanks and `#` comments, and then an "end" token."""
    tokens = []
    line, line_start = 1, 0
    for match in _TOKEN.finditer(text):
        if match.lastgroup != "blank":
            column = match.start() - line_start + 1
            tokens.append(Token(str(match.lastgroup), match[0], line, column))
        if "\n" in match[0]:
            line += match[0].count("\n")
            line_start = match.start() + match[0].rindex("\n") + 1
    last = tokens[-1] if tokens else Token("end", "", 1, 1)
    return [*tokens, Token("end", "", last.line, last.column + len(last.text))]

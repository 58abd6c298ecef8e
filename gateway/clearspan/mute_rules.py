"""Reads the rules of --mute. `tracing/mutes.py` applies them.

These parsers are not in parse_values.py, since the catalogue would slow every command's start.
"""

from dataclasses import dataclass

from clearspan_engines.findings.catalogue import CATALOGUE
from clearspan_engines.findings.finding import near_match


@dataclass(frozen=True)
class MuteRule:
    """Warnings that someone has accepted. An empty model or tensor stands for all."""

    code: str
    model: str = ""
    tensor: str = ""


def finding_code(text: str) -> str:
    if text in CATALOGUE:
        return text
    meant = near_match(text, CATALOGUE)
    advice = f"did you mean `{meant}`?" if meant else "`clearspan explain` lists them"
    raise ValueError(f"expected a finding's code; {advice}")


def rule(text: str) -> MuteRule:
    if "," in text:
        raise ValueError("expected one rule; repeat the flag for each")
    # The tensor comes last, because a name such as `input:0` holds the separator.
    code, *names = map(str.strip, text.split(":", 2))
    if any("*" in name and name != "*" for name in names):
        raise ValueError("`*` stands for every model or tensor, and cannot be part of a name")
    return MuteRule(finding_code(code), *("" if name == "*" else name for name in names))

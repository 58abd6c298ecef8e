"""Measures how deep JSON nests without parsing it, since parsers recurse."""

import numpy as np

from clearspan_engines.findings.finding import Fault

from ...transport.refusals import too_large

_PIECE_BYTES = 128 << 10
_MARKS = b'"[]{}'
_IRRELEVANT = bytes(code for code in range(256) if code not in _MARKS)
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def check_depth(text: bytes, limit: int) -> None:
    """Raise a Fault if arrays and objects nest more than `limit` levels deep."""
    if len(text) <= _PIECE_BYTES and text.count(b"[") + text.count(b"{") <= limit:
        return
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    depth = quotes = 0
    for start in range(0, len(text), _PIECE_BYTES):
        piece = text[start : start + _PIECE_BYTES]
        # Most pieces of a flat tensor have no mark, and searching is far quicker than filtering.
        if not any(mark in piece for mark in _MARKS):
            continue
        marks = np.frombuffer(piece.translate(None, _IRRELEVANT), np.uint8)
        quotes_so_far = quotes + np.cumsum(marks == ord('"'))
        depths = depth + np.cumsum(_STEPS[marks] * (quotes_so_far % 2 == 0))
        if depths.max() > limit:
            problem = "the JSON body nests deeper than {} levels"
            finding = too_large(problem, "--max-json-depth", limit).finding
            raise Fault(finding.with_status("INVALID_ARG"))
        depth, quotes = int(depths[-1]), int(quotes_so_far[-1])

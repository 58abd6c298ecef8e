"""Infers the line that held the GIL for long, from the place where its thread released the GIL.

The sampler needs the GIL, so it cannot look while C code holds it. CPython hands the GIL over after
a call of a C function, on entering a Python function, and at the end of a loop's body. A long C
call is therefore seen on its own line. A long operator, as in `a ** b` or `x in items`, is seen at
the next of those places, so the line before is a suspect too. From Python 3.14, a call with keyword
arguments can be seen late in the same way.
"""

import dis
from typing import NamedTuple

from ..snapshots import FrameSnapshot, StackSnapshot


class GilHolder(NamedTuple):
    """The stack that most likely held the GIL, and the range of suspects in its innermost frame."""

    stack: StackSnapshot
    first_line: int
    last_line: int


def infer_gil_holder(stack: StackSnapshot) -> GilHolder:
    """Given the stack with which a thread released the GIL, infer the one with which it held it."""
    stopped_on_entry = len(stack) > 1 and _is_at_entry(stack[-1])
    *callers, frame = stack[:-1] if stopped_on_entry else stack
    previous_line = _previous_line(frame)
    suspects = sorted((previous_line, frame.line))
    if stopped_on_entry:
        # A C call would have been seen as it returned, so the cause was an operator before this.
        frame = frame._replace(line=previous_line)
    return GilHolder([*callers, frame], *suspects)


def _is_at_entry(frame: FrameSnapshot) -> bool:
    """Return whether a function has been entered, but has run none of its code."""
    if frame.offset < 0:  # Python 3.10 marks it in this way, having no RESUME instruction.
        return True
    # A frame from Cython may have no bytecode.
    opcode = frame.code.co_code[frame.offset : frame.offset + 1]
    return bool(opcode) and dis.opname[opcode[0]] == "RESUME"


def _previous_line(frame: FrameSnapshot) -> int:
    """Return the line of the body that precedes the frame's line, or that line if it is first."""
    lines = (line or 0 for _, _, line in frame.code.co_lines())
    earlier = (line for line in lines if frame.code.co_firstlineno < line < frame.line)
    return max(earlier, default=frame.line)

"""Infers the line that held the GIL, from the instruction at which its thread gave the GIL up.

The sampler needs the GIL, so it cannot look while C code holds it. CPython hands the GIL over only
at a *check*: after a call of a C function, on entering a Python function, and at the end of a
loop's body. A long C call is therefore seen on its own line. A long operator, as in `a ** b` or
`x in items`, has no check after it, so the thread is seen at the next one, often on a later line.
The cause lies between that check and the one before it, and the bytecode says which lines those
are.
"""

import dis
from collections import defaultdict, deque
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import NamedTuple

# These are the starts of instructions' names, in Python 3.10 and later.
_CALLS = ("CALL_FUNCTION", "CALL_METHOD", "CALL_KW")
_OPERATORS = (
    *("BINARY_", "INPLACE_", "UNARY_NEGATIVE", "UNARY_INVERT", "COMPARE_OP", "CONTAINS_OP"),
    *("STORE_SUBSCR", "STORE_SLICE", "DELETE_", "FORMAT_", "FOR_ITER", "UNPACK_EX"),
    *("LIST_EXTEND", "SET_UPDATE", "DICT_UPDATE", "DICT_MERGE"),
)
# C functions of these names release the GIL at once, so a thread that is in one held it earlier.
_BLOCKING_CALLS = ("sleep", "acquire", "recv", "recv_into", "sendall", "select", "poll", "waitpid")
_NO_FALL_THROUGH = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "RETURN_", "RAISE", "RERAISE")


class Suspects(NamedTuple):
    """The line that most likely held the GIL, and the range of those that may have."""

    line: int
    first_line: int
    last_line: int


def has_just_begun(frame: FrameType) -> bool:
    """Return whether a frame is at the check on its entry, and so has run none of its code."""
    return frame.f_lasti < 0 or dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RESUME"


@lru_cache(maxsize=64)
def suspects(code: CodeType, offset: int, *, has_run: bool) -> Suspects:
    """Find the lines that ran since the check before `offset`.

    `has_run` is false if the instruction there is a call whose function has only just begun.
    """
    instructions = list(dis.get_instructions(code))
    stop = next(each for each in reversed(instructions) if each.offset <= offset)
    earlier = _since_last_check(instructions, stop)
    operators = [each for each in earlier if each.opname.startswith(_OPERATORS)]
    calls = list(filter(_is_call, earlier))
    stop_line = _line_at(code, stop.offset) or code.co_firstlineno
    named = (each for each in earlier if each.opcode in dis.hasname)
    if any(e.argval in _BLOCKING_CALLS and _line_at(code, e.offset) == stop_line for e in named):
        has_run = False
    # Python 3.11 makes some calls in PRECALL.
    may_be_cause = _is_call(stop) or stop.opname.startswith(("PRECALL", *_OPERATORS))
    # An earlier call is a suspect too, because there is no check when a Python function returns.
    ranked = [*([stop] if has_run and may_be_cause else []), *operators, *calls]
    lines = [line for each in ranked if (line := _line_at(code, each.offset))]
    lines = lines or [stop_line]
    return Suspects(lines[0], min(lines), max(lines))


def _since_last_check(
    instructions: list[dis.Instruction], stop: dis.Instruction
) -> list[dis.Instruction]:
    """List the instructions on every path to `stop`, nearest first, back to and with a call."""
    before = defaultdict(list)
    for earlier, later in pairwise(instructions):
        if not earlier.opname.startswith(_NO_FALL_THROUGH):
            before[later.offset].append(earlier)
        jumps = earlier.opcode in dis.hasjrel or earlier.opcode in dis.hasjabs
        if jumps and earlier.argval > earlier.offset:  # A backward jump is itself a check.
            before[earlier.argval].append(earlier)
    found: dict[int, dis.Instruction] = {}
    pending = deque(before[stop.offset])
    while pending:
        instruction = pending.popleft()
        if instruction.offset not in found:
            found[instruction.offset] = instruction
            if not _is_call(instruction):
                pending += before[instruction.offset]
    return list(found.values())


def _is_call(instruction: dis.Instruction) -> bool:
    return instruction.opname == "CALL" or instruction.opname.startswith(_CALLS)


def _line_at(code: CodeType, offset: int) -> int | None:
    return next((line for start, end, line in code.co_lines() if start <= offset < end), None)

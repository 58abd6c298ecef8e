"""The line that held the GIL is inferred from the place where its thread released the GIL."""

import sys
import threading

from clearspan_engines.worker.sampling.held_gil import infer_gil_holder
from clearspan_engines.worker.snapshots import FrameSnapshot, snapshot_threads


def stack_down_to(name):
    (stack,) = snapshot_threads([threading.get_ident()]).values()
    return stack[: [frame.code.co_name for frame in stack].index(name) + 1]


def inferred_lines(function, stack):
    """Return the blamed line and the range of suspects, counted from the function's `def`."""
    holder, start = infer_gil_holder(stack), function.__code__.co_firstlineno
    assert holder.stack[-1].code is function.__code__
    return holder.stack[-1].line - start, holder.first_line - start, holder.last_line - start


def test_a_call_is_blamed_on_its_own_line_and_the_line_before_is_a_suspect():
    def model():
        name = "model"
        name = name.lower()
        return stack_down_to(name)

    assert inferred_lines(model, model()) == (3, 2, 3)


def test_a_functions_first_line_is_the_only_suspect():
    def model():
        return stack_down_to("model")

    assert inferred_lines(model, model()) == (1, 1, 1)


def test_a_function_that_was_only_just_entered_leaves_the_blame_before_its_call():
    def model(n):
        large = 7**n
        # A comment is no suspect.
        return abs_of(large)

    def abs_of(number):
        return abs(number)

    stacks = []

    def on_event(frame, event, _):
        if event == "call" and frame.f_code is abs_of.__code__:
            pair = frame.f_back, frame
            stacks.append([FrameSnapshot(f.f_code, f.f_lineno, f.f_lasti) for f in pair])

    sys.setprofile(on_event)
    try:
        model(3)
    finally:
        sys.setprofile(None)

    assert inferred_lines(model, stacks[0]) == (1, 1, 3)

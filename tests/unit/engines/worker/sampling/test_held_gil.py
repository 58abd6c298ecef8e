"""The line that held the GIL is inferred from the instruction at which its thread stopped."""

import sys
import textwrap

from clearspan_engines.worker.sampling.held_gil import suspects


def infer(body, *, has_run):
    """Run `body`, whose lines count from 1, and infer from its call of `stop` or `sleep`."""
    found = []

    def stop(*_):
        frame = sys._getframe(1)
        found.append(suspects(frame.f_code, frame.f_lasti, has_run=has_run))

    code = compile(textwrap.dedent(body).strip(), "model.py", "exec")
    exec(code, {"stop": stop, "sleep": stop, "other": lambda: 1, "n": 3})
    return tuple(found[0])


def test_a_call_that_has_just_returned_is_the_likeliest_cause():
    assert infer("a = n + 1\nstop(a)", has_run=True) == (2, 1, 2)


def test_a_function_that_has_only_begun_leaves_the_blame_with_the_operator_before_it():
    assert infer("a = 7**n\nb = a\nstop(b)", has_run=False) == (1, 1, 1)


def test_a_call_that_blocks_did_not_hold_the_gil():
    assert infer("a = 7**n\nsleep(1)", has_run=True) == (1, 1, 1)


def test_nothing_before_the_previous_call_is_a_suspect():
    assert infer("a = 7**n\nother()\nb = n in [a]\nstop()", has_run=False) == (3, 2, 3)


def test_each_branch_that_leads_there_is_a_suspect():
    body = """
        other()
        if n:
            a = 7**n
        else:
            a = other()
        stop()
        later = 1
        later = 2
        later = 3
    """

    assert infer(body, has_run=False)[:2] == (3, 1)

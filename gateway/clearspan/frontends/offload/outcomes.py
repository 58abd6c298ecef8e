"""A Fault as a value, which can cross to another thread or process, or be raised later."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from clearspan_engines.findings.finding import Fault, Finding

P = ParamSpec("P")
T = TypeVar("T")


def catch_fault(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | Finding:
    """Return the function's result, or the finding of the Fault that it raises."""
    try:
        return function(*args, **kwargs)
    except Fault as fault:
        return fault.finding


def unwrap(result: T | Finding) -> T:
    """Return a result of `catch_fault`, or raise it if it is a finding."""
    if isinstance(result, Finding):
        raise Fault(result)
    return result

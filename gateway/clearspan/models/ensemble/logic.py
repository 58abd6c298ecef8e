"""Boolean formulas over an ensemble's conditions, as reduced ordered binary decision diagrams.

Equal formulas are the same number, so a formula that always holds is `ALWAYS`, however it was
built. Trying every combination of conditions instead would double in cost with each one.
"""

from collections.abc import Hashable, Iterable
from functools import reduce
from sys import maxsize
from typing import NamedTuple

# A formula is an index into the decisions of the `Logic` that made it.
Formula = int
NEVER, ALWAYS = 0, 1
# Some formulas double in size with each variable. This much work takes about a second.
_MAX_CHOICES = 200_000


class TooManyBranchesError(Exception):
    """The formulas have grown too large to work out."""


class _Decision(NamedTuple):
    variable: int
    if_false: Formula
    if_true: Formula


class Logic:
    """Makes and combines formulas. Variables are decided in the order of their first use."""

    def __init__(self) -> None:
        self._variables: dict[Hashable, int] = {}
        self._decisions = [_Decision(maxsize, NEVER, NEVER), _Decision(maxsize, ALWAYS, ALWAYS)]
        self._formulas: dict[_Decision, Formula] = {}
        self._choices: dict[tuple[Formula, Formula, Formula], Formula] = {}

    def variable(self, key: Hashable) -> Formula:
        number = self._variables.setdefault(key, len(self._variables))
        return self._intern(_Decision(number, NEVER, ALWAYS))

    def negate(self, formula: Formula) -> Formula:
        return self._choose(formula, NEVER, ALWAYS)

    def all_of(self, *formulas: Formula) -> Formula:
        return reduce(lambda one, other: self._choose(one, other, NEVER), formulas, ALWAYS)

    def any_of(self, formulas: Iterable[Formula]) -> Formula:
        return reduce(lambda one, other: self._choose(one, ALWAYS, other), formulas, NEVER)

    def example(self, formula: Formula) -> dict[Hashable, bool]:
        """Give values to enough variables that the formula holds. It must not be `NEVER`."""
        keys, values = list(self._variables), {}
        while formula != ALWAYS:
            variable, if_false, if_true = self._decisions[formula]
            value = values[keys[variable]] = if_false == NEVER or if_true == ALWAYS
            formula = if_true if value else if_false
        return values

    def _choose(self, test: Formula, then: Formula, otherwise: Formula) -> Formula:
        """Return the formula for "if `test` then `then` else `otherwise`"."""
        if test in (NEVER, ALWAYS) or then == otherwise:
            return then if test else otherwise
        key = (test, then, otherwise)
        if key not in self._choices:
            if len(self._choices) > _MAX_CHOICES:
                raise TooManyBranchesError
            first = min(self._decisions[formula].variable for formula in key)
            if_false, if_true = zip(*(self._split(formula, first) for formula in key), strict=True)
            decision = _Decision(first, self._choose(*if_false), self._choose(*if_true))
            self._choices[key] = self._intern(decision)
        return self._choices[key]

    def _split(self, formula: Formula, variable: int) -> tuple[Formula, Formula]:
        """Return what is left of a formula if the variable is false, and if it is true."""
        decision = self._decisions[formula]
        return decision[1:] if decision.variable == variable else (formula, formula)

    def _intern(self, decision: _Decision) -> Formula:
        if decision.if_false == decision.if_true:
            return decision.if_true
        if decision not in self._formulas:
            self._formulas[decision] = len(self._decisions)
            self._decisions.append(decision)
        return self._formulas[decision]

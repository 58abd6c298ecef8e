"""Finds calls between models that wait for one another in a circle."""

from __future__ import annotations

from typing import TYPE_CHECKING

from clearspan_engines.findings.catalogue.lifecycles import BLS_DEADLOCK
from clearspan_engines.findings.finding import Finding

from ..calls import Call
from ..workers.instance import Instance, Owner
from .ensemble.model import Ensemble

if TYPE_CHECKING:
    from .local import LocalModel


def is_deadlocked(model: LocalModel, suspects: frozenset[Instance] = frozenset()) -> bool:
    """Whether every instance waits, through however many calls, for one of those that wait."""
    return all(instance and _is_stuck(instance, suspects) for instance in model.instances)


def _is_stuck(instance: Instance, suspects: frozenset[Instance]) -> bool:
    if not instance.bls.holding:
        return False
    return instance in suspects or any(
        _never_ends(call, suspects | {instance}) for call in instance.bls.holding
    )


def _never_ends(call: Call, suspects: frozenset[Instance]) -> bool:
    if call.ended or call.model is None:
        return False
    if isinstance(call.model, Ensemble):
        return any(_never_ends(step, suspects) for step in call.model.running_steps(call))
    if not isinstance(call.model, Owner):  # a remote model, whose instances cannot be seen
        return False
    if call.state is None:
        return is_deadlocked(call.model, suspects)  # type: ignore[arg-type]
    instance: Instance = call.state
    is_executing_or_next = any(call in batch.calls for batch in instance.batches)
    needs_instance = is_executing_or_next or instance.bls.is_held_for(call)
    return needs_instance and _is_stuck(instance, suspects)


def explain_deadlock(call: Call) -> Finding:
    caller = call
    while caller.parent is not None and (caller.origin is None or caller.origin.kind != "call"):
        caller = caller.parent
    model = call.model
    return BLS_DEADLOCK(
        f"deadlock: the call {' > '.join(call.path())} needs an instance of `{model.name}`, and "
        "every one of them is itself waiting on this cycle of calls",
        "do that work in the calling model, or give `instance_group` more instances than there "
        "can be callers at once",
        model=model.name,
        version=model.version,
        where=caller.origin.where if caller.origin else "",
    )

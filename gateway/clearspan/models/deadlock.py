"""Finds calls between models (BLS) that wait for one another in a circle."""

from clearspan_engines.findings.catalogue.lifecycles import BLS_DEADLOCK
from clearspan_engines.findings.finding import Finding

from ..calls import Call
from ..workers.instance import Instance, SentCall
from ..workers.pool import Pool, QueuedCall
from .ensemble.run import EnsembleRun


def is_deadlocked(pool: Pool, suspects: frozenset[Instance] = frozenset()) -> bool:
    """Say whether every instance of a pool is stuck in a cycle of calls.

    This is a depth-first search of who waits for whom. `suspects` are the instances on the path so
    far, so meeting one of them again closes a cycle.
    """
    return all(worker and _is_stuck(worker.instance, suspects) for worker in pool.workers)


def _is_stuck(instance: Instance, suspects: frozenset[Instance]) -> bool:
    holding = instance.bls.holding
    return bool(holding) and (
        instance in suspects
        or any(_never_ends(held.call, suspects | {instance}) for held in holding)
    )


def _never_ends(call: Call, suspects: frozenset[Instance]) -> bool:
    match None if call.ended else call.execution:
        case EnsembleRun() as run:
            return any(_never_ends(step, suspects) for step in run.step_calls.values())
        case QueuedCall(pool):
            return is_deadlocked(pool, suspects)
        case SentCall(instance) as sent:
            is_executing_or_next = any(sent in batch.members for batch in instance.batches)
            needs_instance = is_executing_or_next or instance.bls.is_held_for(call)
            return needs_instance and _is_stuck(instance, suspects)
    return False  # The instances of a remote model cannot be seen.


def explain_deadlock(call: Call) -> Finding:
    """Make the finding for a call that would close a cycle. It points at the nearest BLS call."""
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

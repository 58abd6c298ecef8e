"""Finds the lines on which a step spent its time, from the stacks that its worker sampled.

A stack's time goes to the innermost line of the model's own code in it. What that line had called
is kept beside it. docs/profiles.md describes the `profile` event and this summary.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from ..tracing.schema import Document
from .tree import SpanNode

# These are the activities, of which each line gets one.
COMPUTING = "computing"
STARVED = "starved"
CALLING = "calling"
OTHER_THREADS = "other_threads"
WAITING = "waiting"
MIXED = "mixed"

_MAX_LINES = 10
_MOSTLY = 0.7
_STARVED_SHARE = 0.3
_SUMMED = ("cpu_ns", "runnable_ns", "other_cpu_ns", "shared_thread_ns", "inferred_ns")


class _Stack(NamedTuple):
    """A stack's times, with the model's innermost frame and the innermost frame below that."""

    times: Document
    own: Document
    below: Document | None


def profile_summary(step: SpanNode) -> Document | None:
    """Summarize a step's profile by line, the hottest first. Return None if it has none."""
    profiles = [event["attributes"] for event in step.events("profile")]
    by_line: defaultdict[str, list[_Stack]] = defaultdict(list)
    for profile in profiles:
        for times in profile["stacks"]:
            frames = [profile["frames"][index] for index in times["frames"]]
            if own := [frame for frame in frames if frame.get("own")]:
                below = None if frames[-1].get("own") else frames[-1]
                by_line[_place(own[-1])].append(_Stack(times, own[-1], below))
    if not by_line:
        return None
    sampled_ns = sum(profile["wall_ns"] for profile in profiles)
    lines = [_line(step, where, stacks, sampled_ns) for where, stacks in by_line.items()]
    return {
        "samples": sum(profile["samples"] for profile in profiles),
        "sampled_ns": sampled_ns,
        "step_ns": step.duration_ns,
        "shared": any(profile.get("shared") for profile in profiles),
        "lines": sorted(lines, key=lambda line: -line["ns"])[:_MAX_LINES],
    }


def _place(frame: Document) -> str:
    return f"{frame['file']}:{frame['line']}"


def _line(step: SpanNode, where: str, stacks: list[_Stack], sampled_ns: int) -> Document:
    ns = sum(stack.times["wall_ns"] for stack in stacks)
    sums = {key: sum(stack.times.get(key, 0) for stack in stacks) for key in _SUMMED}
    bls_ns = sum(stack.times["wall_ns"] for stack in stacks if stack.times.get("bls"))
    callees = (node.name for node in step.steps()[1:] if node.get("origin.where") == where)
    inferred = [stack.times for stack in stacks if stack.times.get("inferred_ns")]
    return {
        "where": where,
        "function": stacks[0].own["function"],
        "source": stacks[0].own["source"],
        "ns": ns,
        "share": round(ns / max(1, sampled_ns), 3),
        "activity": _activity(ns, bls_ns, sums),
        **sums,
        "first_line": min((times["first_line"] for times in inferred), default=None),
        "last_line": max((times["last_line"] for times in inferred), default=None),
        "innermost": _innermost(stacks),
        "calls": list(dict.fromkeys(callees)),
    }


def _activity(ns: int, bls_ns: int, sums: dict[str, int]) -> str:
    ready_ns = sums["cpu_ns"] + sums["runnable_ns"]
    if bls_ns >= _MOSTLY * ns:
        return CALLING
    if ready_ns >= _MOSTLY * ns:
        return STARVED if sums["runnable_ns"] >= _STARVED_SHARE * ns else COMPUTING
    if ns - ready_ns < _MOSTLY * ns:
        return MIXED
    return OTHER_THREADS if sums["other_cpu_ns"] >= _MOSTLY * (ns - ready_ns) else WAITING


def _innermost(stacks: list[_Stack]) -> Document | None:
    """Return the library function in which a line spent the most time, if it called any."""
    functions: Counter[tuple[str, str]] = Counter()
    hottest: dict[tuple[str, str], Document] = {}
    for stack in sorted(stacks, key=lambda stack: -stack.times["wall_ns"]):
        if stack.below:
            key = (stack.below["file"], stack.below["function"])
            functions[key] += stack.times["wall_ns"]
            hottest.setdefault(key, stack.below)
    if not functions:
        return None
    ((key, ns),) = functions.most_common(1)
    return {"function": key[1], "where": _place(hottest[key]), "ns": ns}

"""Says what changed between a request's baseline and the request."""

from collections.abc import Callable, Iterator

from ... import wording
from ...tracing.schema import Document

_MODELS_NAMED = 3


def change_notes(change: Document, clock: Callable[[int], str]) -> Iterator[str]:
    """Yield what changed and when, and then the evidence that it matters."""
    when = clock(change["at_ns"])
    if change["kind"] == "shift":
        yield (
            f"the requests around it took {wording.duration(change['median_ns'])} too, and no "
            f"deploy explains that; the usual time is from {when} and before"
        )
        return
    what = " and ".join(map(_describe, change["models"][:_MODELS_NAMED]))
    if more := change["models"][_MODELS_NAMED:]:
        what += f", with {wording.counted(len(more), 'more model')}"
    slowed = change["slowed"]
    if slowed is None:
        yield f"{what}, at {when}; too few requests have run since to tell if that is the cause"
        return
    yield f"requests have taken longer since {what}, at {when}"
    times = (
        f"from {wording.duration(slowed['before_ns'])} to {wording.duration(slowed['after_ns'])}"
    )
    if slowed["lost_capacity"]:
        yield f"`{slowed['model']}` now runs fewer requests at once, and its queue went {times}"
    else:
        yield f"with that, the time that `{slowed['model']}` takes went {times}"
    for model in change["models"][:_MODELS_NAMED]:
        if model["now"] not in (None, model["after"]):
            yield f"`{model['model']}` has changed again since, and that did not cure it"


def change_advice(change: Document) -> str:
    model = change["models"][0]
    if change["slowed"] is None:
        return f"if later requests take as long, look at what changed in {_name(model)}"
    if model["before"]["version"] != model["after"]["version"]:
        version = model["before"]["version"]
        return f"look at what changed in {_name(model)}, or go back to its version {version}"
    return f"look at what changed in the code or config of {_name(model)}, or undo it"


def _name(model: Document) -> str:
    return f"`{model['model']}`{_place(model)}"


def _place(model: Document) -> str:
    return f" on the server behind `{model['via']}`" if model["via"] else ""


def _describe(model: Document) -> str:
    before, after = model["before"], model["after"]
    name = f"`{model['model']}` version {after['version']}"
    if before["version"] != after["version"]:
        return f"{name} replaced version {before['version']}{_place(model)}"
    hashes = f"hash {after['hash'] or 'unknown'}, was {before['hash'] or 'unknown'}"
    return f"the code or config of {name} changed{_place(model)} ({hashes})"

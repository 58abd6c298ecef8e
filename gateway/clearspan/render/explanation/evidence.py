"""The evidence for the cause of a failure, and the commands that are worth running next."""

import re
import shlex
from collections.abc import Iterator

from ... import wording
from ...analysis.tree import SpanNode
from ...tracing.schema import Document
from .neighbours import batch_failure_notes
from .tokens import named_requests

REMOTE_TRACE = "The server that ran that step has its own trace, with any traceback:"
_SHOWN_AS_EVIDENCE = ("call_path", "version", "instance")
_WORKER_FRAMES = re.compile(r'\A(  File "[^"\n]*/clearspan_engines/.*\n(    .*\n)*)+(?=  File)')


def cause_without_evidence(verdict: Document) -> Document:
    """Return the verdict's cause, less the context that `evidence_facts` gives."""
    cause: Document = verdict["cause"]
    context = cause["context"].items()
    remaining = {k: v for k, v in context if k not in _SHOWN_AS_EVIDENCE or not verdict["step"]}
    return cause | {"context": remaining}


def evidence_facts(verdict: Document, blamed: SpanNode | None) -> list[tuple[str, str]]:
    """List labelled facts about the step that is to blame, and about its batch."""
    facts = list(_step_facts(blamed)) if blamed else []
    if verdict["verdict"] == "failed" and verdict["step"]:
        facts += [("batch", note) for note in batch_failure_notes(verdict)]
    return facts


def remote_trace_command(trace: Document, cause: Document | None) -> str:
    """If the cause is on a server whose spans the trace lacks, say how to ask that server."""
    remote_id = cause and cause["context"].get("remote_span_id")
    if remote_id and all(span["span_id"] != remote_id for span in trace["spans"]):
        return remote_why_command(remote_id)
    return ""


def remote_why_command(span_id: str) -> str:
    return f"clearspan why {span_id} --url ITS_HTTP_ADDRESS"


def traceback_lines(finding: Document) -> list[str]:
    """Return a traceback without its title, or the carets that wrapping would misplace."""
    traceback = finding.get("traceback", "")
    if folder := re.match(r"[^/]+/[^/]+/", str(finding["context"].get("where", ""))):
        # The model's files are named as the finding names them.
        traceback = re.sub(rf'(?<=File ")[^"\n]*/(?={re.escape(folder[0])})', "", traceback)
    # The worker's frames, above the model's first, are the same every time.
    traceback = _WORKER_FRAMES.sub("", traceback)
    lines = traceback.splitlines()
    return [line for line in lines if line.strip(" ^~") and not line.startswith("Traceback (most")]


def _step_facts(step: SpanNode) -> Iterator[tuple[str, str]]:
    version, instance = step.get("model.version"), step.get("model.instance")
    names = [_name_with_server(node) for node in step.ancestry() if node.kind == "model"][::-1]
    place = " > ".join(names) + (f", version {version}" if version else "")
    yield "step", place + (f", on {instance}" if instance else "")
    for tensor in step.get("inputs", ()):
        origin = f", from {tensor['producer']}" if tensor.get("producer") else ""
        yield "given", wording.tensor(tensor) + origin
    if (count := step.get("responses.count", 0)) > 1:
        yield "made", f"{wording.counted(count, 'response')}, the last with"
    for tensor in step.get("outputs", ()):
        yield "made", wording.tensor(tensor)
    for future in step.futures():
        if future["state"] in ("failed", "leaked"):
            made = f", made at {future['where']}" if "where" in future else ""
            yield "future", f"{wording.future(future)} {future['state']}{made}"


def _name_with_server(step: SpanNode) -> str:
    """Name a step. If it is the first on a remote server, add that server's address."""
    request = step.parent
    if request is None or request.kind != "request" or request.parent is None:
        return step.name
    caller = next((node for node in request.ancestry() if node.kind == "model"), request)
    return f"{step.name} (at {caller.get('model.instance', 'another server')})"


def next_steps(trace: Document, verdict: Document) -> dict[str, str]:
    """Map each command that is worth running next to its purpose."""
    id = wording.short_id(trace["span_id"])
    purposes = {f"trace {id}": "every step, with its tensors"}
    batch = (verdict["step"] or {}).get("batch") or {}
    suspect = batch.get("suspect")
    if suspect and suspect["span_id"] != trace["span_id"] and verdict["verdict"] != "ok":
        purposes[f"trace {wording.short_id(suspect['span_id'])}"] = "the batch mate"
    ahead = (r for cause, r in named_requests(verdict) if cause["cause"] == "long_prompt_ahead")
    if (other := next(ahead, None)) and other["span_id"] != trace["span_id"]:
        purposes[f"trace {wording.short_id(other['span_id'])}"] = "the long prompt"
    if (change := verdict["change"]) and verdict["slow"]:
        if before := change["example_id"]:
            purposes[f"diff {wording.short_id(before)} {id}"] = "compare it with an earlier request"
        purposes[f"why --model {shlex.quote(trace['model'])}"] = "diagnose the whole service"
    if any(span["attributes"].get("clearspan.request.captured") for span in trace["spans"]):
        purposes[f"replay {id}"] = "send it again"
        if batch.get("size", 1) > 1:
            purposes[f"replay {id} --with-batch"] = "send its whole batch again"
    if trace["status"] == "running":
        purposes["ps"] = "the line that it is on now"
    if cause := verdict["cause"]:
        purposes[f"explain {cause['code']}"] = "what this code means"
    return purposes

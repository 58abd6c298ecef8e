"""Records made by hand, and small models that make real ones."""

import itertools
import random

from clearspan.storage.blocks import RECORDS_PER_BLOCK, StoreError, Tier
from clearspan.storage.packing import make_blocks
from clearspan.storage.queries import find
from clearspan.storage.sqlite_store import SqliteStore
from clearspan.tracing.ids import inner_span_id
from clearspan.tracing.records import Record, Step
from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from clearspan_engines.findings.catalogue.tensors import NAN_OUTPUT
from harness import inp, ints, json_tensor, out, python_model

TIERS = {"ok": Tier.HEALTHY, "flagged": Tier.NOTABLE, "error": Tier.FAILED}
EPOCH_NS = 1_700_000_000 * 10**9
_random = random.Random(0)
_clock = itertools.count(EPOCH_NS, 10**6)

PICKY = python_model(
    "picky",
    inp("IN", "INT32", [-1]) + out("OUT", "INT32", [-1]),
    """
    class TritonPythonModel:
        def execute(self, requests):
            values = pb_utils.get_input_tensor_by_name(requests[0], "IN").as_numpy()
            if values[0] < 0:
                raise ValueError("negative")
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", values)])]
    """,
)


def ask(server, value=1, *, id="", traceparent=""):
    """Calls PICKY, which must fail for a negative value and for no other. Returns the span id."""
    body = {"id": id, "inputs": [json_tensor("IN", ints([value]))]}
    headers = {"traceparent": traceparent} if traceparent else {}
    reply = server.http.post("/v2/models/picky/infer", json=body, headers=headers)
    assert reply.status_code == (500 if value < 0 else 200), reply.text
    return reply.headers["x-span-id"]


def record(outcome="ok", model="a", *, took_ns=1000, wall_ns=None, steps=(), **fields):
    """Unless told otherwise, each starts a millisecond after the one before."""
    children = [Step(2 + n, name, "1", "", 1, (), []) for n, name in enumerate(steps)]
    step = Step(1, model, "1", "", 1, (), [], children=children)
    ids = _random.randbytes(8).hex(), _random.randbytes(16).hex()
    made = Record(*ids, "http", "/infer", model, wall_ns or next(_clock), 1, [step])
    made.end_ns, made.step_count, made.revision = 1 + took_ns, 1 + len(children), 1
    if outcome == "error":
        made.error = MODEL_ERROR("it failed", "")
    if outcome != "ok":
        made.findings = [made.error or NAN_OUTPUT("it holds NaN", "")]
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def callee_of(caller, outcome="ok", **fields):
    parent_id = inner_span_id(caller.span_id, caller.steps[0].number, "execute")
    return record(outcome, trace_id=caller.trace_id, parent_id=parent_id, **fields)


def put(store, records):
    """Returns how many records the store dropped."""
    dropped = 0
    for outcome, group in itertools.groupby(records, lambda record: record.outcome):
        while part := list(itertools.islice(group, RECORDS_PER_BLOCK)):
            dropped += store.append(list(make_blocks(TIERS[outcome], part)))
    return dropped


def stored(state_dir, *ids):
    """Whether the file has all of these requests."""
    try:
        store = SqliteStore.open_to_read(state_dir)
        return all(find(store, id) for id in ids)
    except StoreError:
        return False


def times_found(server, code):
    """This counts the server's own findings, and not those of its fleet."""
    findings = server.debug("findings", local=True)["findings"]
    return sum(finding["count"] for finding in findings if finding["code"] == code)

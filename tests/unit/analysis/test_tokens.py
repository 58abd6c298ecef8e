"""How `why` explains a request to a language model, on made-up records."""

import io
from functools import partial
from types import SimpleNamespace

import pytest
from rich.console import Console

from clearspan.analysis.baseline import baseline_document
from clearspan.analysis.critical_path import critical_intervals
from clearspan.analysis.documents import trace_document
from clearspan.analysis.tree import tree_of
from clearspan.analysis.verdict import verdict_document
from clearspan.render.html.report import render_html
from clearspan.render.terminal.waterfall import render_trace
from clearspan.render.terminal.why import render_why
from clearspan.storage.blocks import Hit, Tier
from clearspan.storage.history.samples import sample_of
from clearspan.storage.history.summaries import Reservoir
from clearspan.storage.packing import decode_records, make_blocks
from clearspan.storage.queries import Match
from clearspan.tracing.ids import inner_span_id
from clearspan.tracing.records import BatchFact, Record, ResponseFact, Step
from clearspan.tracing.token_totals import own_totals
from clearspan.workers.own_queue import OwnQueueWait
from clearspan_engines.findings.catalogue.requests import REQUEST_CANCELLED
from clearspan_engines.protocol.tokens import TokenUsage
from clearspan_engines.sdk import span_event

MS = 10**6
EPOCH_NS = 1_700_000_000 * 10**9
NOW_MS = 1_000_000  # The usual requests come before this time, and the unusual ones after it.
# The engine takes this long for a step, and this long for each token of a prompt.
STEP_MS, PROMPT_TOKEN_MS = 20, 0.5
VLLM = {"gen_ai.provider.name": "vllm"}


class Engine:
    """Makes the records that a language model leaves, and stores them."""

    def __init__(self):
        self.records, self.parts, self.history = [], {}, None
        self.wrap = lambda record: record

    def call(
        self, at_ms=0, prompt=40, output=20, queue_ms=0.1, slow_prefill_ms=0, slow_decode_ms=0,
        client="", instance="llm_0", digest="aaa", **usage,
    ):  # fmt: skip
        number = len(self.records) + 1
        usage = TokenUsage(prompt, output, **{"slots": 2} | usage)
        start_ns = int((NOW_MS + at_ms) * MS) + number  # No two calls arrive at once.
        begun_ns, enqueued_ns = start_ns + MS, start_ns + 3 * MS
        usage.scheduled_ns = enqueued_ns + int(queue_ms * MS)
        prefill_ms = STEP_MS + PROMPT_TOKEN_MS * (prompt - usage.cached_tokens) + slow_prefill_ms
        usage.first_token_ns = usage.scheduled_ns + int(prefill_ms * MS)
        decode_ms = STEP_MS * max(0, output // usage.sequences - 1) + slow_decode_ms
        usage.last_token_ns = end_ns = usage.first_token_ns + int(decode_ms * MS)

        inputs = (("text_input", "BYTES", (1,), 4 * prompt),)
        step = Step(0, "llm", "1", digest, start_ns, inputs, [ResponseFact(0, end_ns, ())])
        step.queued, step.instance = True, instance
        step.batch = BatchFact(number, 1, 1, "unbatched")
        step.begun_ns = step.called_ns = begun_ns
        step.returned_ns, step.end_ns, step.response_count = begun_ns + 1000, end_ns + MS, 1
        step.tokens = usage
        step.events = [span_event("generate", begun_ns, end_ns, dict(VLLM), id="e" * 16)]
        edges = (begun_ns, enqueued_ns, usage.scheduled_ns, usage.first_token_ns, end_ns)
        phases = ("prefill", "decode") if output else ("pool",)
        for index, name in enumerate(("tokenize", "queue", *phases)):
            step.events.append(span_event(name, *edges[index : index + 2], parent="e" * 16))
        OwnQueueWait.begin(step, enqueued_ns).end(step, usage.scheduled_ns)
        record = self.wrap(record_of(step, f"{number:08x}" * 2, client=client))
        self.records.append(record)
        return record

    def usual(self, count=30, **options):
        for index in range(count):
            self.call(
                -NOW_MS + 10_000 * (len(self.records) + 1), **{"output": 18 + index % 5} | options
            )
        return self

    def store(self):
        records = [*self.records, *self.parts.values()]
        blocks = list(make_blocks(Tier.HEALTHY, records))
        return SimpleNamespace(
            scan=lambda wanted: (
                Hit(block.tier, block.last_wall_ns, b"", partial(decode_records, block.records))
                for block in blocks
                if block.tier in wanted.tiers and wanted.admits(block)
            )
        )

    def why(self, record):
        part = self.parts.get(record.span_id)
        match = Match(record, 0, [record, part] if part else ())
        trace = trace_document(match, private=True)
        baseline = baseline_document(self.store(), match, history=self.history)
        verdict = verdict_document(trace, baseline)
        assert sum(part["ns"] for part in verdict["critical_path"]) == verdict["duration_ns"]
        return verdict | {
            "text": printed(render_why(trace, baseline)),
            "html": render_html(trace, baseline),
            "ms": {part["stage"]: round(part["ns"] / MS) for part in verdict["critical_path"]},
            "causes": [cause["cause"] for cause in (verdict["tokens"] or {}).get("causes", ())],
        }

    def in_an_ensemble(self, record):
        (llm,) = record.steps
        llm.number = 1
        top = Step(0, "chat", "1", "eee", llm.start_ns - MS, llm.inputs, [], children=[llm])
        top.end_ns, top.response_count = llm.end_ns + MS, 1
        return record_of(top, record.span_id, step_count=2, client=record.client)

    def behind_a_gateway(self, record, is_joined=True):
        (llm,) = record.steps
        step = Step(0, "llm", "1", "rrr", llm.start_ns - MS, llm.inputs, [], queued=True)
        step.batch, step.served_tokens = BatchFact(0, 1, 1, "remote"), own_totals(llm)
        step.begun_ns = step.called_ns = step.start_ns
        step.end_ns, step.response_count = llm.end_ns + MS, 1
        outer = record_of(step, "f" + record.span_id[1:], server="gateway")
        record.parent_id = inner_span_id(outer.span_id, 0, "execute")
        if is_joined:
            self.parts[outer.span_id] = record
        return outer


def record_of(step, span_id, **more):
    times = (EPOCH_NS + step.start_ns, step.start_ns)
    ids = (span_id, span_id * 2)
    return Record(*ids, "http", "/v1", step.model, *times, [step], end_ns=step.end_ns, **more)


def printed(page):
    console = Console(file=io.StringIO(), width=100)
    console.print(page)
    return " ".join(console.file.getvalue().split())


def cancel(record, after_ms):
    """Make a call end while it is queued. The engine hears of that a little later."""
    step = record.steps[0]
    record.end_ns = step.end_ns = step.start_ns + after_ms * MS
    record.error = REQUEST_CANCELLED("the client left", "")
    step.error, step.responses, step.response_count = record.error.code, [], 0
    step.tokens = TokenUsage(step.tokens.input_tokens, slots=2)
    begun_ns, enqueued_ns, heard_ns = step.start_ns + MS, step.start_ns + 3 * MS, step.end_ns + MS
    step.events = [
        span_event("generate", begun_ns, heard_ns, dict(VLLM), id="e" * 16),
        span_event("tokenize", begun_ns, enqueued_ns, parent="e" * 16),
        span_event("queue", enqueued_ns, heard_ns, parent="e" * 16),
    ]
    step.begun_ns = step.called_ns = begun_ns
    OwnQueueWait.begin(step, enqueued_ns)
    return record


def assert_nested(trace):
    """Check both the spans as they are exported, and the tree that is drawn from them."""
    spans = {span["span_id"]: span for span in trace["spans"]}
    for span in spans.values():
        parent = spans[span["parent_id"]] if span["parent_id"] else span
        assert parent["start_ns"] <= span["start_ns"] <= span["end_ns"] <= parent["end_ns"], span
    root = tree_of(trace)
    for node in root.walk():
        assert all(node.start_ns <= c.start_ns and c.end_ns <= node.end_ns for c in node.children)
    turns = list(critical_intervals(root))
    assert [turn[1] for turn in turns[1:]] == [turn[2] for turn in turns[:-1]]


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture(params=["alone", "in_an_ensemble", "behind_a_gateway"])
def anywhere(request, engine):
    engine.wrap = getattr(engine, request.param, engine.wrap)
    return engine.usual()


def test_a_wait_in_the_engine_is_queue_time_and_is_counted_once(engine):
    record = engine.call(queue_ms=5000)
    trace = trace_document(Match(record, 0), private=False)

    assert_nested(trace)
    assert engine.why(record)["ms"] == {
        "busy_instance": 1, "tokenize": 2, "model_queue": 5000, "prefill": 40, "decode": 380,
        "transfer": 1,
    }  # fmt: skip
    text = printed(render_trace(trace, 100))
    assert "queue 5.0 s (5.0 s model queue) · execute 422 ms" in text
    assert "tokens 40 in · 20 out · first after 5.0 s · then 20 ms each" in text


def test_only_the_engine_s_span_has_counts_that_a_backend_adds_up(engine):
    step = tree_of(trace_document(Match(engine.call(), 0), private=False)).steps()[0]

    assert (step.get("tokens.input"), step.get("tokens.output")) == (40, 20)
    assert not any(name.startswith("gen_ai.") for name in step.span["attributes"])


def test_a_call_that_is_cancelled_in_the_queue_keeps_its_spans(engine):
    engine.usual().call(-10, output=200)
    engine.call(-10, output=200)
    record = cancel(engine.call(), after_ms=2000)
    trace = trace_document(Match(record, 0), private=False)

    assert_nested(trace)
    assert {"generate", "tokenize"} < {span["name"] for span in trace["spans"]}
    found = engine.why(record)
    assert (found["verdict"], found["reason"]) == ("cancelled", "slots_busy")
    assert found["ms"]["model_queue"] == 1997


def test_a_long_prompt_that_is_cancelled_in_prefill_is_not_blamed_on_the_queue(engine):
    found = engine.usual().why(cancel(engine.call(prompt=8000), after_ms=2000))

    assert (found["slow"], found["causes"]) == (False, [])
    assert "max_num_seqs" not in found["text"]
    assert "the engine does not say when prefill began" in found["text"]


def test_a_generation_that_is_still_running_is_not_called_slow(engine):
    record = engine.usual().call(output=1)
    (step,) = record.steps
    record.end_ns = step.end_ns = 0
    step.events = [event for event in step.events if event.name != "span"]
    trace = trace_document(Match(record, 0), private=True, now_ns=record.start_ns + 9000 * MS)

    verdict = verdict_document(trace, baseline_document(engine.store(), Match(engine.call(), 0)))

    assert (verdict["verdict"], verdict["slow"]) == ("running", False)
    assert verdict["tokens"]["prefill_ns"] == 40 * MS


def test_a_python_model_s_own_queue_is_explained_without_tokens(engine):
    def python_call(*arguments, **options):
        record = engine.call(*arguments, **options)
        step = record.steps[0]
        step.tokens = None
        # The model's own span covers both its wait and its work.
        step.events = [e for e in step.events if e.attributes.get("name") in (None, "generate")]
        return record

    first = python_call(output=100, client="batch")
    record = python_call(10, queue_ms=2000)
    found = engine.why(record)

    assert_nested(trace_document(Match(record, 0), private=False))
    assert (found["reason"], found["tokens"]) == ("model_queue", None)
    assert (found["ms"]["model_queue"], found["ms"]["generate"]) == (2000, 422)
    assert f"longest on {first.span_id[:8]} from client batch" in found["text"]


@pytest.mark.parametrize(
    ("attributes", "stage", "reason"), [({}, "queue", None), (VLLM, "model_queue", "model_queue")]
)
def test_a_span_named_queue_is_a_wait_only_if_it_is_vllm_s(engine, attributes, stage, reason):
    """A trace from before engines reported their waits has only the span."""
    record = engine.call(queue_ms=2000)
    step = record.steps[0]
    step.tokens, step.events = None, [event for event in step.events if event.name == "span"]
    step.begun_ns = step.called_ns = step.start_ns + MS
    step.events[0].attributes["attributes"] = attributes

    found = engine.why(record)

    assert (found["bottleneck"]["stage"], found["reason"]) == (stage, reason)
    drawn = printed(render_trace(trace_document(Match(record, 0), private=False), 100))
    assert ("░░░░" in drawn) == bool(reason)


def test_an_ordinary_request_has_no_cause_and_no_advice(anywhere):
    found = anywhere.why(anywhere.call())

    assert (found["verdict"], found["reason"], found["large"]) == ("ok", None, False)
    assert "= note" not in found["text"] and "= help" not in found["text"]
    assert "decode 380 ms for 20 tokens: 20 ms apart, usually 20 ms" in found["text"]


def test_a_long_output_at_the_usual_pace_is_long_and_not_slow(anywhere):
    found = anywhere.why(anywhere.call(output=500))

    assert (found["verdict"], found["reason"]) == ("ok", "long_output")
    assert found["expected_ns"] == pytest.approx(found["duration_ns"], rel=0.01)
    assert "its output is long: it has 500 tokens, and most have 20" in found["text"]


def test_a_remote_s_count_of_tokens_will_do_without_its_trace(engine):
    engine.wrap = partial(engine.behind_a_gateway, is_joined=False)
    found = engine.usual().why(engine.call(output=500))

    assert (found["verdict"], found["reason"], found["ms"]["decode"]) == ("ok", "long_output", 9980)
    assert found["tokens"]["queue_ns"] is None


def test_the_history_gives_the_pace_once_the_traces_are_gone(engine):
    samples = [sample_of(record) for record in engine.usual().records]
    succeeded = SimpleNamespace(succeeded=Reservoir.of(len(samples), samples))
    summary = SimpleNamespace(series=SimpleNamespace(model="llm"), samples=succeeded)
    engine.records, engine.history = [], SimpleNamespace(summaries=lambda *_: [summary])
    long = engine.call(output=500)
    long.span_id = "a" * 16

    found = engine.why(long)

    assert (found["usual"]["source"], found["verdict"]) == ("history", "ok")
    assert found["reason"] == "long_output"


def test_a_long_prompt_at_the_usual_pace_is_not_slow(anywhere):
    found = anywhere.why(anywhere.call(prompt=8000))

    assert (found["verdict"], found["reason"]) == ("ok", "large_input")
    assert "its prompt is long: it has 8,000 tokens, and most have 40" in found["text"]


def test_a_short_prompt_among_long_ones_is_not_slow_for_its_fixed_cost(engine):
    engine.usual(prompt=4000, output=1)

    assert engine.why(engine.call(prompt=4, output=1))["verdict"] == "ok"


def test_choices_decode_side_by_side(engine):
    found = engine.usual().why(engine.call(output=40, sequences=2))

    assert found["tokens"]["per_output_token_ns"] == STEP_MS * MS


@pytest.mark.parametrize("stage", ["model_queue", "prefill", "decode"])
def test_a_short_request_is_slow_although_longer_ones_take_longer(engine, stage):
    engine.usual(output=500)
    option = "queue_ms" if stage == "model_queue" else f"slow_{stage}_ms"

    found = engine.why(engine.call(**{option: 2000}))

    assert (found["verdict"], found["bottleneck"]["stage"], found["causes"]) == ("slow", stage, [])
    assert "slow for its tokens: 5.7 times the usual 424 ms" in found["text"]


def test_longer_outputs_after_a_deploy_are_not_its_fault(engine):
    engine.usual().usual(output=200, digest="bbb")

    found = engine.why(engine.call(output=200, digest="bbb"))

    assert (found["verdict"], found["reason"]) == ("ok", "long_output")


def test_a_deploy_that_slows_each_token_is_blamed(engine):
    engine.usual().usual(slow_decode_ms=1000, digest="bbb")

    found = engine.why(engine.call(slow_decode_ms=1000, digest="bbb"))

    assert (found["verdict"], found["reason"]) == ("slow", "deploy")


def test_busy_slots_are_named_with_who_held_them(anywhere):
    anywhere.call(output=145)
    anywhere.call(output=400, client="[red]<blink>")
    found = anywhere.why(anywhere.call(100, queue_ms=2920))

    assert (found["verdict"], found["reason"]) == ("slow", "slots_busy")
    assert "all 2 slots were busy for 2.8 s of its wait, held by 2 other" in found["text"]
    assert "`max_num_seqs`" in found["text"]
    assert "from client [red]<blink> held one longest" in found["text"]
    assert "&lt;blink" in found["html"] and "<blink>" not in found["html"]


@pytest.mark.parametrize("other", [{"instance": "llm_1"}, {"at_ms": 5000}])
def test_a_wait_with_a_free_slot_is_not_put_down_to_slots(engine, other):
    engine.usual().call(output=400)
    engine.call(output=400, **other)

    found = engine.why(engine.call(100, queue_ms=3000))

    assert (found["reason"], found["causes"]) == ("model_queue", [])
    assert "`gpu_memory_utilization`" in found["text"]


@pytest.mark.parametrize(
    ("stage", "at_ms", "delay"),
    [
        ("model_queue", 10, "queue_ms"),
        ("prefill", 0, "slow_prefill_ms"),
        ("decode", -100, "slow_decode_ms"),
    ],
)
def test_the_long_prompt_that_was_ahead_is_named(engine, stage, at_ms, delay):
    long = engine.usual().call(prompt=6000, client="archive")

    found = engine.why(engine.call(at_ms, **{delay: 3000}))

    (cause,) = found["tokens"]["causes"]
    assert (found["reason"], found["bottleneck"]["stage"]) == ("long_prompt_ahead", stage)
    assert cause["ns"] == pytest.approx(3000 * MS, rel=0.02)
    sentence = f"request {long.span_id[:8]} from client archive had a prompt of 6,000 tokens"
    assert sentence in found["text"]
    assert "long_prefill_token_threshold" in found["text"]
    assert "had a prompt of 6,000 tokens" in found["html"]


def test_long_prompts_that_were_read_together_cost_their_time_once(engine):
    engine.usual().call(prompt=6000)
    engine.call(prompt=6000)

    (cause,) = engine.why(engine.call(10, queue_ms=3000))["tokens"]["causes"]

    assert (cause["count"], cause["ns"]) == (2, pytest.approx(3000 * MS, rel=0.02))


@pytest.mark.parametrize(
    "long", [{"instance": "llm_1"}, {"cached_tokens": 5990}, {"at_ms": -4000, "output": 1}]
)
def test_a_long_prompt_that_was_not_in_the_way_is_not_named(engine, long):
    engine.usual().call(prompt=6000, **long)

    assert engine.why(engine.call(10, queue_ms=3000))["causes"] == []


def test_a_long_prompt_that_did_not_slow_the_decode_is_not_named(engine):
    engine.usual().call(prompt=6000)

    assert engine.why(engine.call(-100, output=200))["causes"] == []


def test_a_prompt_of_the_usual_length_is_not_long(engine):
    engine.usual(prompt=6000).call(prompt=6000)

    assert engine.why(engine.call(10, prompt=6000, queue_ms=3000))["causes"] == []


def test_preemption_is_named_only_if_it_cost_time(anywhere):
    harmless = anywhere.why(anywhere.call(preemptions=1, slow_decode_ms=30))
    costly = anywhere.why(anywhere.call(10_000, preemptions=2, slow_decode_ms=3000))

    assert (harmless["causes"], costly["reason"]) == ([], "preempted")
    assert "it was preempted 2 times, which cost it about 3.0 s" in costly["text"]
    assert "`kv_cache_memory_bytes`" in costly["text"]


def test_preemption_needs_no_baseline_if_another_call_shows_the_pace(engine):
    engine.call(output=200)

    assert engine.why(engine.call(preemptions=1, slow_decode_ms=3000))["reason"] == "preempted"


def test_a_cache_that_is_off_is_named_although_that_is_usual(engine):
    found = engine.usual(prompt=4000, repeated_tokens=3900).why(
        engine.call(prompt=4000, repeated_tokens=3900)
    )

    assert (found["verdict"], found["reason"]) == ("ok", "prefix_not_kept")
    assert "the cache supplied 0 of its 4,000 tokens, though 3,900 repeat" in found["text"]
    assert "`enable_prefix_caching`" in found["text"]


def test_a_prompt_whose_start_differs_is_slow_beside_its_cached_peers(engine):
    engine.usual(prompt=4000, cached_tokens=3900, repeated_tokens=3900)

    hit = engine.why(engine.call(prompt=4000, cached_tokens=3888, repeated_tokens=3900))
    miss = engine.why(engine.call(10_000, prompt=4000))

    assert (hit["verdict"], hit["causes"]) == ("ok", [])
    assert (miss["verdict"], miss["reason"]) == ("slow", "prefix_differs")


def test_a_miss_that_is_small_beside_the_decode_is_not_named(engine):
    found = engine.usual().why(engine.call(prompt=400, output=500, repeated_tokens=384))

    assert found["causes"] == []


def test_an_embedding_has_no_decode(engine):
    found = engine.usual(output=0).why(engine.call(output=0))

    assert (found["verdict"], found["tokens"]["decode_ns"]) == ("ok", None)
    assert "prefill 40 ms for 40 tokens" in found["text"]
    assert engine.why(engine.call(9000, prompt=4000, output=0))["verdict"] == "ok"
    assert engine.why(engine.call(19_000, output=0, slow_prefill_ms=500))["verdict"] == "slow"

"""What `why` compares a request with, on made-up traffic in a store that is held in memory."""

import io
import random
import re
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace

import pytest
from rich.console import Console

from clearspan.analysis.baseline import baseline_document
from clearspan.analysis.divergence import diff_document
from clearspan.analysis.documents import trace_document
from clearspan.analysis.verdict import verdict_document
from clearspan.render.terminal.diff import render_diff
from clearspan.render.terminal.why import render_why
from clearspan.storage.blocks import Hit, Tier
from clearspan.storage.history.samples import sample_of
from clearspan.storage.history.summaries import Reservoir
from clearspan.storage.packing import decode_records, make_blocks
from clearspan.storage.queries import Match
from clearspan.tracing.durations import RecentMean
from clearspan.tracing.records import BatchFact, Gate, Record, Skip, Step
from clearspan.tracing.waits import FIRST_USE_EVENT
from clearspan_engines.findings.catalogue.tensors import NAN_OUTPUT
from clearspan_engines.protocol.events import Event

MS = 10**6
EPOCH_NS = 1_700_000_000 * 10**9
APART_NS = 10**9


@dataclass(frozen=True)
class Stage:
    """How one step of the ensemble `search` behaves."""

    ms: float
    version: str = "1"
    digest: str = "aaa"
    ms_per_item: float = 0
    queue_ms: float = 0
    batching_ms: float = 0
    batch: int = 1
    dispatch: str = "unbatched"
    instances: int = 1
    served_by: tuple = ()


TOKENIZE, RANK = Stage(2), Stage(8)
SLOW_RANK = Stage(60, "2", "bbb")
SKIPPED = None


def request(number, length=8, noise=1.0, warns=False, **stages):
    """Make the record of the request that arrives `number` seconds into the traffic."""
    start_ns = now_ns = (number + 1) * APART_NS
    inputs = (("X", "FP32", (length,), 4 * length),)
    top = Step(0, "search", "1", "eee", start_ns, inputs, [], children=[], response_count=1)
    for name, stage in ({"tokenize": TOKENIZE, "rank": RANK} | stages).items():
        if stage is SKIPPED:
            top.skips = [Skip(name, 1, "is_hard", "condition", Gate("is_hard", (0,)))]
            continue
        step = Step(len(top.children) + 1, name, stage.version, stage.digest, now_ns, inputs, [])
        step.queued, step.instance = True, f"{name}_{number % stage.instances}"
        step.batch = BatchFact(
            number, stage.batch, 1, "remote" if stage.served_by else stage.dispatch
        )
        step.batching_ns, step.served_by = int(stage.batching_ms * MS), stage.served_by
        step.begun_ns = step.called_ns = now_ns + int(stage.queue_ms * MS) + step.batching_ns
        now_ns = step.begun_ns + int((stage.ms + stage.ms_per_item * length) * noise * MS)
        step.returned_ns = step.end_ns = now_ns
        top.children.append(step)
    top.end_ns = now_ns
    ids = (f"{number:016x}", f"{number:032x}")
    record = Record(*ids, "http", "/infer", "search", EPOCH_NS + start_ns, start_ns, [top])
    record.end_ns, record.step_count = now_ns, 3
    record.findings = [NAN_OUTPUT("it holds NaN", "", model="rank")] if warns else None
    return record


@dataclass
class Traffic:
    """A store that files requests into tiers and blocks as the server does."""

    seed: int = 0
    records: list = field(default_factory=list)
    evicted: int = 0  # This many of the oldest requests have left the healthy tier.
    history: object = None

    def send(self, count, length=lambda: 8, **options):
        chance = random.Random(self.seed + len(self.records))
        for _ in range(count):
            noise = chance.lognormvariate(0, 0.08)
            self.records.append(request(len(self.records), length(), noise, **options))
        return self.records[-count:]

    def load(self, model):
        record = request(len(self.records))
        record.kind, record.model, record.steps = "load", model, []
        self.records.append(record)

    def evict(self, *, keep_history):
        self.evicted = len(self.records)
        samples = [sample_of(record) for record in self.records]
        random.Random(0).shuffle(samples)
        summary = SimpleNamespace(
            series=SimpleNamespace(model="search"),
            samples=SimpleNamespace(succeeded=Reservoir.of(len(samples), samples[:100])),
        )
        if keep_history:
            self.history = SimpleNamespace(summaries=lambda *_: [summary])

    def store(self):
        mean, tiers = RecentMean(), {Tier.HEALTHY: [], Tier.NOTABLE: []}
        for number, record in enumerate(self.records):
            took_ns = record.end_ns - record.start_ns
            if record.findings or record.kind == "load" or mean.observe(took_ns):
                tiers[Tier.NOTABLE].append(record)
            elif number >= self.evicted:
                tiers[Tier.HEALTHY].append(record)
        blocks = [
            block
            for tier, records in tiers.items()
            for start in range(0, len(records), 100)
            for block in make_blocks(tier, records[start : start + 100])
        ]
        blocks.sort(key=lambda block: -block.last_wall_ns)
        return SimpleNamespace(
            scan=lambda wanted: (
                Hit(block.tier, block.last_wall_ns, b"", partial(decode_records, block.records))
                for block in blocks
                if block.tier in wanted.tiers and wanted.admits(block)
            )
        )

    def why(self, record=None):
        return explain(self.store(), record or self.records[-1], self.history)


def document(record):
    return trace_document(Match(record, 0), private=True)


def printed(page):
    console = Console(file=io.StringIO(), width=80)
    console.print(page)
    return " ".join(console.file.getvalue().split())


def explain(store, record, history=None):
    """Return the verdict, with the page's text under `text`."""
    baseline = baseline_document(store, Match(record, 0), history=history)
    text = printed(render_why(document(record), baseline))
    return verdict_document(document(record), baseline) | {"text": text}


@pytest.fixture
def traffic():
    traffic = Traffic()
    traffic.send(150)
    return traffic


@pytest.mark.parametrize("index", [0, 1, 99, 249])
def test_every_request_after_a_bad_deploy_is_slow_and_names_the_version(traffic, index):
    verdict = traffic.why(traffic.send(250, lambda: 9, rank=SLOW_RANK)[index])

    assert (verdict["verdict"], verdict["reason"]) == ("slow", "deploy")
    assert "since `rank` version 2 replaced version 1" in verdict["text"]
    assert verdict["change"]["at_ns"] == traffic.records[150].wall_ns
    table_ns = sum(part["usual_ns"] for part in verdict["critical_path"])
    assert table_ns == pytest.approx(verdict["usual"]["median_ns"], rel=0.02), "one baseline"


def test_a_deploy_is_found_among_a_million_requests_by_reading_few_blocks():
    reads = []

    def read(block):
        reads.append(block)
        numbers = range(100 * block, 100 * block + 100)
        return [request(n, rank=RANK if n < 612_345 else SLOW_RANK) for n in numbers]

    def scan(wanted):
        for block in reversed(range(10_000) if Tier.HEALTHY in wanted.tiers else ()):
            first_ns = EPOCH_NS + (100 * block + 1) * APART_NS
            last_ns = first_ns + 99 * APART_NS + 100 * MS
            if last_ns >= wanted.since_wall_ns and first_ns <= wanted.until_wall_ns:
                yield Hit(Tier.HEALTHY, last_ns, b"", partial(read, block))

    verdict = explain(SimpleNamespace(scan=scan), request(999_990, rank=SLOW_RANK))

    assert verdict["slow"]
    assert verdict["change"]["at_ns"] == request(612_345).wall_ns
    assert len(reads) < 70


@pytest.mark.parametrize("since", [1, 200])
@pytest.mark.parametrize(
    "harmless",
    [{"tokenize": Stage(2, "2", "ccc")}, {"rank": Stage(60, "3", "ccc")}],
    ids=["of another step", "of the same step"],
)
def test_a_later_harmless_deploy_neither_hides_a_bad_one_nor_takes_the_blame(
    traffic, harmless, since
):
    traffic.send(200, rank=SLOW_RANK)
    traffic.send(since, **{"rank": SLOW_RANK} | harmless)

    verdict = traffic.why()

    assert verdict["slow"]
    (model,) = verdict["change"]["models"]
    assert (model["model"], model["after"]["version"]) == ("rank", "2")


def test_small_regressions_do_not_move_the_baseline(traffic):
    for version, ms in enumerate((11, 15, 21, 29), 2):
        traffic.send(120, rank=Stage(ms, str(version)))

    verdict = traffic.why()

    assert (verdict["slow"], verdict["reason"]) == (True, "deploy")
    assert verdict["usual"]["median_ns"] < 14 * MS


@pytest.mark.parametrize(
    "releases",
    [
        [Stage(8, "2", "bbb")],
        [SLOW_RANK, RANK],
        [SLOW_RANK, Stage(8, "3", "ccc")],
        [Stage(0.1, "2", "bbb"), RANK],
        [Stage(0.1, "1", "bbb"), RANK],
    ],
    ids=["harmless", "rollback", "fix", "rollback of a quicker version", "undoing quicker code"],
)
@pytest.mark.parametrize("since", [1, 150])
def test_after_a_harmless_deploy_or_a_rollback_nothing_is_slow(traffic, releases, since):
    for rank in releases[:-1]:
        traffic.send(150, rank=rank)
    traffic.send(since, rank=releases[-1])

    verdict = traffic.why()

    assert (verdict["verdict"], verdict["reason"]) == ("ok", None)
    assert "version" not in verdict["text"]


def test_a_bad_version_that_is_deployed_again_is_slow_again(traffic):
    for rank in (SLOW_RANK, RANK, SLOW_RANK):
        traffic.send(150, rank=rank)

    assert "`rank` version 2 replaced" in traffic.why()["text"]


def test_the_record_of_a_load_reveals_a_short_spell_on_other_code():
    """Version 1 served only between two long spells of version 2."""
    traffic = Traffic()
    traffic.send(300, rank=SLOW_RANK)
    traffic.send(100)
    traffic.load("rank")
    traffic.send(2500, rank=SLOW_RANK)

    assert "`rank` version 2 replaced version 1" in traffic.why()["text"]


def test_a_change_of_code_or_config_is_named_by_its_hash(traffic):
    traffic.send(150, rank=Stage(60, "1", "bbb"))

    assert "code or config of `rank` version 1 changed (hash bbb, was aaa)" in traffic.why()["text"]


def test_a_deploy_that_slows_a_later_step_is_named(traffic):
    traffic.send(150, tokenize=Stage(2, "2"), rank=Stage(60))

    text = traffic.why()["text"]

    assert "`tokenize` version 2 replaced" in text
    assert "the time that `rank` takes went from" in text


def test_a_deploy_on_a_remote_server_is_named_and_its_time_is_not_transfer():
    traffic = Traffic()
    (before, *_) = traffic.send(150, rank=Stage(8, served_by=(("ranker", "1", "aaa"),)))
    traffic.send(150, rank=Stage(60, served_by=(("ranker", "2", "bbb"),)))

    verdict = traffic.why()
    diff = printed(render_diff(diff_document(document(before), document(traffic.records[-1])), 80))

    assert "`ranker` version 2 replaced version 1 on the server behind `rank`" in verdict["text"]
    assert verdict["bottleneck"]["stage"] == "remote_call"
    assert "first difference: at `rank`, version of remote `ranker`: 1 in A, 2 in B" in diff


@pytest.mark.parametrize(
    "rank",
    [
        replace(SLOW_RANK, queue_ms=400, instances=4),
        Stage(8, digest="bbb", queue_ms=400),
        Stage(8, digest="bbb", batching_ms=100, instances=4),
    ],
    ids=["slower code", "fewer instances", "a batching delay"],
)
def test_a_wait_that_a_deploy_caused_is_not_advised_more_instances(rank):
    traffic = Traffic()
    traffic.send(150, rank=Stage(8, instances=4))
    traffic.send(150, rank=rank)

    verdict = traffic.why()

    assert (verdict["slow"], verdict["reason"]) == (True, "deploy")
    assert "`count`" not in verdict["text"]


@pytest.mark.parametrize(
    "busier", [Stage(8, "2", queue_ms=400), Stage(40, "2", batch=8)], ids=["queue", "batches"]
)
def test_a_harmless_deploy_is_not_blamed_for_more_traffic(traffic, busier):
    traffic.send(150, rank=busier)

    assert "version" not in traffic.why()["text"]


def test_a_harmless_deploy_is_not_blamed_when_lighter_traffic_leaves_batches_unfilled():
    traffic = Traffic()
    traffic.send(150, rank=Stage(8, batching_ms=1, dispatch="full"))
    traffic.send(150, rank=Stage(8, "2", batching_ms=100, dispatch="delay_elapsed"))

    assert "version" not in traffic.why()["text"]


def test_a_harmless_deploy_is_not_blamed_for_a_later_slowdown_which_is_still_slow(traffic):
    traffic.send(150, rank=Stage(8, "2"))
    traffic.send(400, rank=Stage(60, "2"))

    verdict = traffic.why()

    assert (verdict["slow"], verdict["change"]["kind"]) == (True, "shift")
    assert "version" not in verdict["text"]


def test_a_harmless_deploy_is_not_blamed_for_larger_inputs():
    traffic = Traffic()
    traffic.send(150, rank=Stage(1, ms_per_item=1))
    traffic.send(150, lambda: 200, rank=Stage(1, "2", ms_per_item=1))

    verdict = traffic.why()

    assert (verdict["change"], verdict["reason"]) == (None, "large_input")


def test_the_only_request_since_a_deploy_names_it_without_blaming_it(traffic):
    traffic.send(1, rank=SLOW_RANK)

    text = traffic.why()["text"]

    assert re.search(r"slow: .* `rank` version 2 replaced version 1, at .* too few requests", text)


@pytest.mark.parametrize(
    ("length", "stages", "reason"),
    [
        pytest.param(1500, {"tokenize": Stage(1500)}, "large_input", id="large in another step"),
        pytest.param(1500, {"rank": replace(SLOW_RANK, ms=1500)}, "large_input", id="large in it"),
        pytest.param(8, {"tokenize": Stage(1500)}, None, id="another step stalls"),
        pytest.param(8, {"rank": replace(SLOW_RANK, ms=1500)}, None, id="it stalls"),
        pytest.param(8, {"tokenize": Stage(2, queue_ms=1500)}, None, id="another step's queue"),
        pytest.param(8, {"rank": replace(SLOW_RANK, queue_ms=1500)}, "deploy", id="its queue"),
    ],
)
def test_a_bad_deploy_is_blamed_only_for_the_time_that_it_cost(traffic, length, stages, reason):
    traffic.send(150, rank=SLOW_RANK)
    traffic.send(1, lambda: length, **{"rank": SLOW_RANK} | stages)

    verdict = traffic.why()

    assert (verdict["slow"], verdict["reason"]) == (True, reason)
    assert ("go back to its version 1" in verdict["text"]) == (reason == "deploy")
    assert ("not the main reason" in verdict["text"]) == (reason != "deploy")


@pytest.mark.parametrize(
    ("length", "stages", "reason"),
    [
        pytest.param(2000, {"rank": Stage(400, "2")}, "large_input", id="large"),
        pytest.param(8, {"tokenize": Stage(400)}, None, id="in another step"),
        pytest.param(8, {"rank": Stage(400, "2")}, "deploy", id="in the new version"),
    ],
)
def test_an_untested_deploy_is_suspected_only_if_it_fits(traffic, length, stages, reason):
    traffic.send(1, rank=Stage(8, "2"))
    traffic.send(1, lambda: length, **{"rank": Stage(8, "2")} | stages)

    assert traffic.why()["reason"] == reason


@pytest.mark.parametrize(
    ("length", "ms", "reason"),
    [(2000, 400, "large_input"), (8, 400, "first_use"), (24, 3000, "first_use")],
)
def test_a_first_call_is_cold_only_if_its_size_does_not_explain_it(traffic, length, ms, reason):
    (record,) = traffic.send(1, lambda: length, rank=Stage(ms))
    rank = record.steps[0].children[-1]
    rank.events = [Event(rank.begun_ns, FIRST_USE_EVENT, {})]

    verdict = traffic.why()

    assert verdict["reason"] == reason
    assert ("model_warmup" in verdict["text"]) == (reason == "first_use")


@pytest.fixture
def mixed():
    """One request in ten is large, and so long that it is stored as a latency outlier."""
    traffic = Traffic()
    for _ in range(30):
        traffic.send(9, rank=Stage(1, ms_per_item=0.1))
        traffic.send(1, lambda: 3000, rank=Stage(1, ms_per_item=0.1))
    return traffic


def test_a_large_request_that_takes_what_such_requests_take_is_not_slow(mixed):
    verdict = mixed.why()

    assert (verdict["verdict"], verdict["reason"]) == ("ok", "large_input")
    assert "its input is large: `X`: yours [3000], usually [8]" in verdict["text"]


def test_a_large_request_can_be_slow_for_its_size(mixed):
    mixed.send(1, lambda: 3100, rank=Stage(1500))

    verdict = mixed.why()

    assert (verdict["verdict"], verdict["reason"]) == ("slow", None)
    assert "slow for its size" in verdict["text"]
    assert verdict["usual"]["median_ns"] == pytest.approx(303 * MS, rel=0.1)


def test_a_small_request_cannot_hide_among_large_ones():
    traffic = Traffic()
    for _ in range(30):
        traffic.send(9, lambda: 3000, rank=Stage(300))
        traffic.send(1)
    traffic.send(1, rank=Stage(200))

    assert traffic.why()["slow"]


def test_a_deploy_that_slows_only_large_requests_is_found(mixed):
    for _ in range(30):
        mixed.send(9, rank=Stage(1.8, "2"))
        mixed.send(1, lambda: 3000, rank=Stage(900, "2"))

    assert mixed.why()["reason"] == "deploy"
    assert mixed.why(mixed.records[-2])["change"] is None


@pytest.mark.parametrize("earlier", [0, 1, 4, 5])
@pytest.mark.parametrize("source", ["traces", "history"])
def test_a_rare_and_costly_branch_is_not_slow(source, earlier):
    traffic = Traffic()
    traffic.send(50, rank=SKIPPED)
    traffic.send(earlier, rank=Stage(200))
    if source == "history":
        traffic.evict(keep_history=True)
    traffic.send(1, rank=Stage(200))

    verdict = traffic.why()

    assert (verdict["verdict"], verdict["change"]) == ("ok", None)
    assert (verdict["usual"] or {"requests": 0})["requests"] == earlier


@pytest.mark.parametrize(("rank", "model"), [(Stage(3000), "rank"), (SKIPPED, "tokenize")])
def test_a_request_can_be_slow_for_its_branch(rank, model):
    traffic = Traffic()
    traffic.send(50, rank=SKIPPED)
    traffic.send(2, rank=Stage(200))
    traffic.send(1, tokenize=Stage(50), rank=rank)

    verdict = traffic.why()

    assert (verdict["verdict"], verdict["bottleneck"]["model"]) == ("slow", model)


@pytest.mark.parametrize(("moved", "expected"), [(4, "ok"), (100, "slow")])
def test_a_deploy_is_blamed_for_a_costly_branch_only_if_most_requests_now_take_it(moved, expected):
    traffic, router = Traffic(), Stage(2, "2", "bbb")
    traffic.send(150, rank=SKIPPED)
    traffic.send(100 - moved, tokenize=router, rank=SKIPPED)
    traffic.send(moved, tokenize=router, rank=Stage(200))

    verdict = traffic.why()

    assert verdict["verdict"] == expected
    assert ("`tokenize` version 2 replaced version 1" in verdict["text"]) == (expected == "slow")


def test_requests_with_a_standing_warning_are_a_baseline_for_each_other():
    traffic = Traffic()
    (*_, ordinary) = traffic.send(150, warns=True)
    traffic.send(250, warns=True, rank=SLOW_RANK)

    verdict = traffic.why()

    assert (verdict["verdict"], verdict["slow"], verdict["reason"]) == ("flagged", True, "deploy")
    assert re.search(r"warning\[nan_output\].* slow: ", verdict["text"])
    assert not traffic.why(ordinary)["slow"]


def test_the_history_stands_in_for_traces_that_were_dropped(traffic):
    traffic.send(100, rank=SLOW_RANK)
    traffic.evict(keep_history=True)
    traffic.send(200, rank=SLOW_RANK)

    verdict = traffic.why()

    assert (verdict["slow"], verdict["usual"]["source"]) == (True, "history")
    assert verdict["bottleneck"]["usual_ns"] == pytest.approx(8 * MS, rel=0.1)
    assert "`rank` version 2 replaced version 1" in verdict["text"]
    assert "clearspan diff" not in verdict["text"], "there is no earlier trace to compare with"


def test_outliers_that_outlive_their_neighbours_do_not_pass_for_the_usual(traffic):
    for _ in range(10):
        traffic.send(30)
        traffic.send(1, rank=Stage(500))
    traffic.evict(keep_history=False)
    traffic.send(6)
    traffic.send(1, rank=Stage(500))

    verdict = traffic.why()

    assert (verdict["slow"], verdict["usual"]["requests"]) == (True, 6)


@pytest.mark.parametrize("seed", range(10))
def test_mixed_sizes_across_harmless_deploys_raise_no_alarm(seed):
    traffic, chance = Traffic(seed), random.Random(seed)
    for version in "123":
        rank = Stage(3, version, ms_per_item=0.2)
        traffic.send(chance.randint(100, 300), lambda: chance.randint(4, 400), rank=rank)
    store = traffic.store()

    verdicts = [explain(store, record) for record in chance.sample(traffic.records, 5)]

    assert [v["change"] for v in verdicts if v["change"] and v["change"]["requests"]] == []
    assert not any(v["slow"] and v["usual"]["like_size"] for v in verdicts)


def test_diff_leads_with_the_deploy_that_mattered_and_ends_with_noise():
    before = request(1)
    after = request(2, length=9, tokenize=Stage(2, "2"), rank=SLOW_RANK)

    found = diff_document(document(before), document(after))["differences"]

    assert [(d["call_path"][-1], d["aspect"], d["minor"]) for d in found] == [
        ("rank", "version", False),
        ("rank", "hash", False),
        ("tokenize", "version", False),
        ("rank", "time", False),
        *[(model, "input", True) for model in ("search", "tokenize", "rank")],
    ]


@pytest.mark.parametrize(("length", "aspect"), [(9, "time"), (800, "input")])
def test_diff_leads_with_a_length_only_if_it_differs_widely(length, aspect):
    one, other = request(1), request(2, length, rank=Stage(60))

    assert diff_document(document(one), document(other))["first"]["aspect"] == aspect

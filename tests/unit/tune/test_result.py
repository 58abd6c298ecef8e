from clearspan.render.terminal.tuning import patchable, render_tuning
from clearspan.tune.config_files import ConfigFile
from clearspan.tune.knobs import KnobEdit, KnobPlan, Knobs
from clearspan.tune.result import TuneResult
from clearspan.tune.rig import Measurement
from clearspan.tune.search import TuneLimits
from clearspan.verify.judging import Judgement


def page_of(document):
    return render_tuning(document).unwrapped().plain


def test_a_run_that_measured_nothing_does_not_claim_that_nothing_is_better():
    document = TuneResult("m", [], is_complete=False).document(TuneLimits())

    assert (document["speedup"], document["diff"], document["before"]) == (1.0, "", None)
    assert page_of(document).startswith("Out of time")
    assert "raise --budget" in page_of(document)


def test_a_limit_that_the_present_configs_break_is_named():
    result = TuneResult("m", [], "nothing_better", concurrency=4, before=Measurement(10, 1e6, 9e6))

    assert "its p99 is 9.0 ms, over --max-p99" in page_of(result.document(TuneLimits(10**6)))


def test_a_proposal_shows_both_sides_its_costs_and_what_was_unsafe(tmp_path):
    result = TuneResult("m\x1b", [], "faster", concurrency=32, pairs=2, root=tmp_path)
    result.original = KnobPlan.of({"m": Knobs(1, True, 8)})
    result.proposal = result.original.changed("m", queue_delay_us=2000)
    result.before, result.after = Measurement(100, 3e8, 4e8), Measurement(250, 1e8, 2e8)
    result.judgement, result.banned = Judgement([]), {KnobEdit("m", "instances"): "`Y` differs"}
    result.texts = {ConfigFile(tmp_path / "m/config.pbtxt", b"old\n"): "new\n"}

    document = result.document(TuneLimits())

    assert document["speedup"] == 2.5
    assert document["diff"].startswith("--- a/m/config.pbtxt\n+++ b/m/config.pbtxt\n")
    page = " ".join(page_of(document).split())
    assert page.startswith("Faster: with this change, `m\\x1b` serves 2.5 times")
    assert "requests/s 100 250 p50 300 ms 100 ms p99 400 ms 200 ms" in page
    assert "a call will wait up to 2.0 ms for `m`" in page
    assert "a change of instances is not safe for `m`: `Y` differs" in page


def test_answers_that_outnumber_the_captures_are_said_to_be_of_those():
    result = TuneResult("m", [], "faster", concurrency=32, pairs=2, requests=43)
    result.before, result.after = Measurement(100, 3e8, 4e8), Measurement(250, 1e8, 2e8)
    document = result.document(TuneLimits())

    def page(compared):
        return " ".join(page_of(document | {"verify": {"compared": compared}}).split())

    assert "no difference in 64 answers to the 43 requests" in page(64)
    assert page(43).endswith("no difference in 43 answers")


def test_a_piped_diff_keeps_what_patch_needs_and_escapes_the_rest():
    assert patchable(" \ufeff\ta\r\n # \x1b[2J\rb\n") == " \ufeff\ta\r\n # \\x1b[2J\\rb\n"

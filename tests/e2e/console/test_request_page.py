"""The console's page of one request, as headless Chromium shows it."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from e2e.cli import shelf
from e2e.cli.shelf import TALKER, TOKENIZER, ask_waiter, embed, place_of, send, send_batch, speak
from harness import ensemble, inp, ints, out, python_model, step, wait_until
from harness.browser import NARROW, WIDE, overflows_sideways, overlapping_labels

HOSTILE = "</pre><script>document.title='x'</script><img src=x onerror=alert(1)>&amp;"
STREAMER = python_model(
    "streamer",
    inp("COUNT", "INT32", [1])
    + out("IDS", "INT32", [-1])
    + "model_transaction_policy { decoupled: true }",
    """
    import support

    class TritonPythonModel:
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            for index in range(support.array(requests[0], "COUNT").item()):
                ids = pb_utils.Tensor("IDS", np.zeros(1 + index % 7, np.int32))
                sender.send(pb_utils.InferenceResponse([ids]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """,
)
NUMBERS = inp("IN", "INT32", [1]) + out("OUT", "INT32", [1])
LONG_NAMES = [f"recommendation_candidate_ranker_multilang_v{n:02}" for n in range(2)]
ECHO = """
    import support

    class TritonPythonModel:
        def execute(self, requests):
            outputs = [pb_utils.Tensor("OUT", support.array(each, "IN")) for each in requests]
            return [pb_utils.InferenceResponse([output]) for output in outputs]
    """
TENSORS = ["IN", *(f"features_{n}" for n in range(1, 20)), "OUT"]
PIPELINE = ensemble(
    "pipeline",
    NUMBERS,
    *(step(LONG_NAMES[n % 2], {"IN": TENSORS[n]}, {"OUT": TENSORS[n + 1]}) for n in range(20)),
)
MODELS = [*shelf.MODELS, STREAMER, PIPELINE, *(python_model(n, NUMBERS, ECHO) for n in LONG_NAMES)]
FLAGS = ["--stall-secs", "600"]


@pytest.fixture(scope="module")
def usual_ids(server):
    return [embed(server, "a day") for _ in range(20)]


@pytest.fixture
def show(console, page):
    def show(id, query=""):
        page.goto(console.signed(f"/traces/{id}{query}"))
        page.wait_for_selector(".busy", state="detached")

    return show


def sections(page):
    """On a busy machine any step can run long enough to have a profile, so that is left out."""
    found = "#request > section:not(#profile)"
    return page.eval_on_selector_all(found, "all => all.map(each => each.id)")


def words(text):
    return " ".join(text.replace("`", "").lower().split())


def assert_readable(page):
    for viewport in (WIDE, NARROW):
        page.set_viewport_size(viewport)
        assert not overflows_sideways(page)
        assert overlapping_labels(page) == []


def test_a_failure_starts_with_its_cause_and_links_to_its_model_and_group(
    server, usual_ids, page, show
):
    show(embed(server, f"fail {HOSTILE}", id=HOSTILE), "?since=6h")

    assert sections(page) == ["why", "waterfall", "graph", "logs", "comparison"]
    assert page.inner_text("h1").startswith("Request to embed failed after")
    cause = page.inner_text("#why article")
    assert HOSTILE in cause
    assert place_of(TOKENIZER, "raise ValueError") in cause
    assert "raise ValueError(text)" in cause
    assert HOSTILE in page.inner_text("#logs")
    assert page.locator("main script, main img, [style]").count() == 0
    assert page.get_attribute("h1 a", "href") == "/models/embed?since=6h"
    assert page.get_attribute("#why article a", "href") == "/findings?since=6h&code=execute_raised"
    assert_readable(page)


def test_a_slow_request_gets_the_sentences_of_why_and_a_flame_graph(server, usual_ids, page, show):
    id = embed(server, "a " * 200)
    printed = shelf.run(server, "why", id)
    show(id)

    said = re.split(r"= note:|= help:", printed[printed.index("slow") :].partition("\n\n")[0])
    assert len(said) > 1
    for sentence in said:
        assert words(sentence) in words(page.inner_text("#why"))
    assert "encoder" in page.inner_text("#critical-path tr:has(.badge)")
    assert page.text_content("#graph .node.warning .node-name") == "encoder"
    hottest = page.locator(".frame.own", has_text="time.sleep")
    assert hottest.bounding_box()["width"] > 0.7 * page.locator(".flame").bounding_box()["width"]
    assert_readable(page)


def test_the_comparison_is_with_a_success_unless_another_request_is_chosen(
    server, usual_ids, page, show
):
    chosen = embed(server, "fail")
    show(embed(server, "a " * 50), "?since=6h")
    typical = page.get_attribute("#comparison .sides a", "href")
    assert typical.removeprefix("/traces/").removesuffix("?since=6h") in usual_ids
    assert "First difference: at embed, input TEXT" in page.inner_text("#comparison")

    page.get_by_label("Compare with another request").fill(chosen)
    page.keyboard.press("Enter")

    page.wait_for_url(f"**?compare={chosen}&since=6h#comparison")
    assert "execute_raised" in page.inner_text("#comparison table")


def test_an_unknown_request_to_compare_with_does_not_lose_the_page(usual_ids, page, show):
    show(usual_ids[-1], "?compare=absent")

    assert sections(page)[:2] == ["why", "waterfall"]
    assert "No recorded request has the ID absent" in page.inner_text("#comparison")


def test_a_batch_mate_is_one_click_away(server, page, show):
    victim, _, culprit = send_batch(server, 4, 4, 600)
    show(victim)
    assert page.get_attribute("#why .evidence a", "href") == f"/traces/{culprit}"

    page.locator("#neighbours tr", has_text="the odd one out").get_by_role("link").click()

    page.wait_for_url(f"**/traces/{culprit}")
    assert "this request is the odd one out" in page.inner_text("#why")


def test_a_queued_request_is_shown_running_and_then_links_to_the_one_ahead(
    server, page, show, gate
):
    with ThreadPoolExecutor(2) as pool:
        ahead = pool.submit(ask_waiter, server, gate=str(gate.path))
        try:
            gate.wait_for("entered")
            pool.submit(send, server, "waiter", {"TEXT": np.array([b"a"], object)}, id="behind")
            server.wait_queued("waiter", 1)
            show("behind")
            assert "is still running" in page.inner_text("h1")
        finally:
            gate.open()
    wait_until(lambda: server.trace("behind")["status"] != "running", "the request to end")

    page.get_by_role("link", name="Reload").click()

    assert page.get_attribute("#neighbours td a", "href") == f"/traces/{ahead.result()}"
    assert "succeeded" in page.inner_text("h1")


def test_a_task_that_died_is_among_the_futures_and_repeats_open_by_keyboard(server, page, show):
    show(speak(server, -30))

    died = page.locator(".future.error", has_text="talk").first.inner_text()
    assert "failed" in died
    assert place_of(TALKER, "create_task") in died
    visible = page.locator("#waterfall .span-name:visible", has_text="shouter")
    assert visible.count() < 10
    page.locator("#waterfall .repeats > summary").press("Enter")
    assert visible.count() == 30
    assert_readable(page)


def test_a_long_stream_shows_both_its_ends_and_counts_the_rest(server, page, show):
    show(speak(server, 3000, "streamer"))

    sizes = page.locator("#streams .plot").first
    kept = sizes.locator(".mark").count()
    assert sizes.locator("text").all_text_contents() == [f"{3000 - kept:,} more", "#0", "#2,999"]
    first, second, *_ = (bar.bounding_box() for bar in sizes.locator(".mark .value").all())
    assert second["x"] > first["x"] + first["width"] > first["x"] + 2
    assert second["height"] == pytest.approx(2 * first["height"], rel=0.05)
    assert_readable(page)


def test_twenty_steps_with_long_names_stay_apart(server, page, show):
    show(send(server, "pipeline", {"IN": ints([1])}))

    names = page.eval_on_selector_all(
        "#graph a.node",
        "all => all.map(n => [...n.querySelectorAll('.node-name')].map(t => t.textContent))",
    )
    assert ["".join(lines) for lines in names] == LONG_NAMES * 10
    assert_readable(page)


def test_a_load_has_no_comparison(server, page, show):
    (load,) = server.debug("traces", kind="load", model="streamer")["traces"]
    show(load["span_id"])

    assert page.inner_text("h1").startswith("Load of streamer succeeded")
    assert sections(page) == ["waterfall"]

"""`clearspan trace --html`, as headless Chromium shows it."""

import re

import pytest

from e2e.cli.shelf import TALKER, embed, place_of, speak

HOSTILE = "</pre></title><script>document.title='x'</script><img src=x onerror=alert(1)>&amp;"


@pytest.fixture
def open_trace(server, page, tmp_path):
    def open_trace(id):
        file = tmp_path / "trace.html"
        assert server.cli("trace", id, "--html", str(file)).returncode == 0
        page.goto(file.as_uri())

    return open_trace


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def boxes(locator):
    """Where each shape is, without its outline."""
    return locator.evaluate_all("all => all.map(shape => shape.getBoundingClientRect().toJSON())")


def test_the_page_has_the_findings_the_waterfall_the_graph_and_the_streams(
    server, page, open_trace
):
    open_trace(speak(server, -5))

    (finding,) = texts(page, "#why article")
    assert "died of KeyError" in finding
    assert place_of(TALKER, "raise KeyError") in finding
    assert texts(page, ".span-name")[:4] == ["request", "speech v1", "talker v1", "shouter v1 #0"]
    assert texts(page, ".node-name") == ["inputs", "talker", "shouter"]
    assert texts(page, ".node.error .node-name") == ["talker"]
    assert texts(page, ".edge text") == ["COUNT [1]", "WORD [1]"]
    marks = boxes(page.locator("#streams figure:last-child .plot").first.locator(".mark"))
    assert len(marks) == 6, "five responses and the error"
    assert [mark["x"] for mark in marks] == sorted(mark["x"] for mark in marks)


def test_bars_are_to_scale_and_the_critical_path_covers_the_request(server, page, open_trace):
    id = embed(server, "a " * 100)
    request, *_, encoding = server.trace(id)["spans"]
    open_trace(id)

    whole, *_, bar = boxes(page.locator("#waterfall .work"))

    def share(ns):
        return pytest.approx(ns / (request["end_ns"] - request["start_ns"]), abs=0.01)

    assert whole["width"] > 500
    assert (bar["x"] - whole["x"]) / whole["width"] == share(
        encoding["start_ns"] - request["start_ns"]
    )
    critical = sum(part["width"] for part in boxes(page.locator("#waterfall .critical")))
    assert critical == pytest.approx(whole["width"], rel=0.01)


def test_a_row_opens_to_show_its_tensors(server, page, open_trace):
    open_trace(embed(server, "one two"))
    assert "from tokenizer" not in page.inner_text("body")

    page.locator("#waterfall summary", has_text="encoder").click()

    assert "IDS INT32 [1,2] 8 B from tokenizer" in page.inner_text("body")


def test_it_compares_with_the_usual_and_names_the_time_zone(server, page, open_trace):
    open_trace(embed(server, "a " * 100))

    assert "Usual is the median of" in page.inner_text("#why")
    assert re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC", page.inner_text("header.title"))


def test_markup_stays_text_and_nothing_is_loaded(server, page, open_trace):
    open_trace(embed(server, f"fail {HOSTILE}", id=HOSTILE))

    assert HOSTILE in page.inner_text("header.title")
    assert HOSTILE in page.inner_text("#why article h3")
    assert texts(page, "script, img, link, iframe, form, [src], [href]:not([href^='#'])") == []
    assert page.evaluate("performance.getEntriesByType('resource').length") == 0
    policy = page.get_attribute("meta[http-equiv=Content-Security-Policy]", "content")
    assert policy.startswith("default-src 'none'; style-src 'sha256-")


def test_a_file_that_cannot_be_written_gets_a_sentence(server, tmp_path):
    file = tmp_path / "absent/trace.html"

    result = server.cli("trace", embed(server, "one"), "--html", str(file))

    assert result.stderr == f"error: {file} cannot be written: No such file or directory.\n"

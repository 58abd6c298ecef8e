"""`clearspan trace --html`, as headless Chromium shows it."""

import pytest

from e2e.cli.shelf import TALKER, embed, place_of, speak

HOSTILE = "</pre></title><script>document.title='x'</script><img src=x onerror=alert(1)>&amp;"


@pytest.fixture
def open_trace(server, browser, tmp_path):
    def open_trace(id):
        file = tmp_path / "trace.html"
        assert server.cli("trace", id, "--html", str(file)).returncode == 0
        browser.open(file.as_uri())

    return open_trace


def test_the_page_has_the_findings_the_waterfall_the_graph_and_the_streams(
    server, browser, open_trace
):
    open_trace(speak(server, -5))

    (finding,) = browser.each("#findings article")
    assert "died of KeyError" in finding
    assert place_of(TALKER, "raise KeyError") in finding
    assert browser.each(".row .name")[:4] == ["request", "speech v1", "talker v1", "shouter v1 #0"]
    assert browser.each(".box .name", "e.textContent") == ["inputs", "talker", "shouter"]
    assert browser.each(".box.error .name", "e.textContent") == ["talker"]
    assert browser.each(".edge text", "e.textContent") == ["COUNT [1]", "WORD [1]"]
    marks = browser.boxes("#streams figure:last-child .mark")
    assert len(marks) == 6, "five responses and the error"
    assert [mark["x"] for mark in marks] == sorted(mark["x"] for mark in marks)


def test_bars_are_to_scale(server, browser, open_trace):
    id = embed(server, "a " * 100)
    request, *_, encoding = server.trace(id)["spans"]
    open_trace(id)

    whole, *_, bar = browser.boxes(".track .work")

    def share(ns):
        return pytest.approx(ns / (request["end_ns"] - request["start_ns"]), abs=0.01)

    assert whole["width"] > 500
    assert (bar["x"] - whole["x"]) / whole["width"] == share(
        encoding["start_ns"] - request["start_ns"]
    )


def test_a_row_opens_to_show_its_tensors(server, browser, open_trace):
    open_trace(embed(server, "one two"))
    assert "from tokenizer" not in browser.each("body")[0]

    browser.click("//summary[span[starts-with(., 'encoder')]]")

    assert "IDS INT32 [1,2] 8 B from tokenizer" in browser.each("body")[0]


def test_markup_stays_text_and_nothing_is_loaded(server, browser, open_trace):
    open_trace(embed(server, f"fail {HOSTILE}", id=HOSTILE))

    assert HOSTILE in browser.each("header")[0]
    assert HOSTILE in browser.each("#findings h3")[0]
    assert browser.each("script, img, link, iframe, [src], [href]") == []
    assert browser.each("html", "performance.getEntriesByType('resource').length") == [0]


def test_a_file_that_cannot_be_written_gets_a_sentence(server, tmp_path):
    file = tmp_path / "absent/trace.html"

    result = server.cli("trace", embed(server, "one"), "--html", str(file))

    assert result.stderr == f"error: {file} cannot be written: No such file or directory.\n"

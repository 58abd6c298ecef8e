"""`clearspan traces` and `clearspan findings`."""

import json
import time
from datetime import datetime

import pytest

from e2e.cli.shelf import TOKENIZER, embed, place_of, run, run_json, speak, watching
from harness import wait_until


def listed(server, *filters):
    return [trace["span_id"] for trace in run_json(server, "traces", *filters)["traces"]]


def test_the_newest_is_nearest_the_prompt(server):
    good, bad = embed(server, "one", id="order-1"), embed(server, "fail")

    heading, *rows = (line.split() for line in run(server, "traces", "-n", "2").splitlines())

    assert heading == ["ID", "TIME", "STATUS", "TOOK", "MODEL", "WHAT"]
    assert [(row[0], row[2], row[5], row[-1]) for row in rows] == [
        (good, "ok", "embed", "order-1"),
        (bad, "error", "embed", "execute_raised"),
    ]


def test_each_filter_narrows_the_list(server):
    start = datetime.now().isoformat()
    slow, raised = embed(server, "a " * 100), embed(server, "fail")
    middle = datetime.now().isoformat()
    mistyped, spoken = embed(server, "wrong type"), speak(server, 1)

    def since_start(*filters):
        return listed(server, "--since", start, *filters)

    assert since_start() == [spoken, mistyped, raised, slow]
    assert since_start("--until", middle) == [raised, slow]
    assert since_start("--status", "error") == [mistyped, raised]
    assert since_start("--code", "execute_raised") == [raised]
    assert since_start("--model", "shouter") == [spoken], "a step counts"
    assert slow in since_start("--min-duration", "300ms")
    assert since_start("--min-duration", "1h") == []
    assert listed(server, "--since", "10m", "-n", "1") == [spoken]


def test_an_empty_list_says_so(server):
    assert run(server, "traces", "--model", "absent") == "No recorded request matches.\n"


@pytest.mark.parametrize(("flag", "value"), [("--min-duration", "250"), ("--since", "25:61")])
def test_a_time_that_cannot_be_read_is_refused_with_examples(server, flag, value):
    result = server.cli("traces", flag, value)

    assert result.returncode == 2
    assert f"'{value}' is not" in result.stderr
    assert "10m" in result.stderr


def test_follow_lists_each_new_request_once(server, tmp_path):
    expected = [embed(server, "fail before")]
    flags = ("--follow", "--json", "--status", "error", "-n", "1")

    with watching(server, tmp_path / "out", "traces", *flags) as lines:
        for _ in range(2):
            wait_until(lambda: len(lines()) == len(expected), "it has caught up")
            embed(server, "what a great day")
            expected.extend([embed(server, "fail"), embed(server, "wrong type")])
        wait_until(lambda: len(lines()) >= len(expected), "it has caught up")
        time.sleep(1)  # for a repeat to show

        assert [json.loads(line)["span_id"] for line in lines()] == expected


def test_follow_prints_its_heading_once(server, tmp_path):
    with watching(server, tmp_path / "out", "traces", "-f", "--model", "embed") as lines:
        wait_until(lines, "it has started")
        id = embed(server, "one")
        wait_until(lambda: lines()[-1].startswith(id), "the new request is listed")

        assert [line for line in lines() if line.startswith("ID ")] == lines()[:1]


def test_findings_are_grouped_and_counted(server):
    filters = ("--code", "execute_raised", "--model", "tokenizer")
    embed(server, "fail")
    (before,) = run_json(server, "findings", *filters)["findings"]
    embed(server, "a " * 13)
    latest = [embed(server, f"fail {number}") for number in range(3)][-1]

    page = run(server, "findings")

    assert f"{latest[:8]}  model `tokenizer` raised ValueError: fail 2\n" in page
    (count,) = (line for line in page.splitlines() if place_of(TOKENIZER, "raise ") in line)
    assert count.split()[:2] == [str(before["count"] + 3), "times"]
    assert page.count("error[execute_raised]") == 1
    assert page.index("error[execute_raised]") < page.index("warning[nan_output]")

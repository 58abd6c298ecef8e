"""`clearspan diff`."""

from e2e.cli.shelf import SHOUTER, embed, run, run_json, send, send_batch, speak
from harness import Server, strings


def untimed(server, a, b):
    """On a busy machine, any two requests may differ in time."""
    found = run_json(server, "diff", a, b)["differences"]
    return [(*d["call_path"][-1:], d["aspect"]) for d in found if d["aspect"] != "time"]


def test_the_producer_of_a_bad_tensor_comes_before_the_step_that_failed(server):
    good, bad = embed(server, "right type"), embed(server, "wrong type")

    page = run(server, "diff", good, bad)

    assert "first difference: at `tokenizer`, output IDS: INT32 [1,2] 8 B in A, FP64 [1,2]" in page
    assert untimed(server, good, bad)[-1] == ("encoder", "outcome")


def test_a_step_that_was_never_reached_is_named(server):
    good, bad = embed(server, "pass"), embed(server, "fail")

    assert untimed(server, good, bad) == [("tokenizer", "outcome"), ("encoder", "calls")]
    assert untimed(server, bad, good) == [("tokenizer", "outcome"), ("encoder", "calls")]


def test_texts_of_about_one_length_do_not_differ(server):
    one, other = embed(server, "a fine day"), embed(server, "one awful night")

    assert untimed(server, one, other) == []
    assert "No step differs" in run(server, "diff", one, one)


def test_a_batch_and_the_time_that_it_cost_both_show(server):
    together, alone = send_batch(server, 4, 4, 4)[0], send_batch(server, 4)[0]

    found = run_json(server, "diff", together, alone)["differences"]

    assert (found[0]["aspect"], found[0]["a"], found[0]["b"]) == ("batch", 3, 1)
    assert ("time", "batching_delay") in [(d["aspect"], d["subject"]) for d in found]


def test_steps_that_were_folded_away_still_count(server):
    found = run_json(server, "diff", speak(server, 100), speak(server, 150))["differences"]

    assert [(d["aspect"], d["a"], d["b"]) for d in found if d["aspect"] != "time"] == [
        ("responses", 100, 150),
        ("calls", 100, 150),
    ]


def test_a_change_of_code_shows_in_the_hash(tmp_path):
    flags = ["--model-control-mode", "explicit", "--load-model", "shouter"]
    with Server(tmp_path, [SHOUTER], flags) as server:
        before = send(server, "shouter", {"WORD": strings([b"hey"])})
        code = server.repository / "shouter/1/model.py"
        code.write_text(code.read_text().replace("upper", "title"))
        server.http.post("/v2/repository/models/shouter/load").raise_for_status()
        after = send(server, "shouter", {"WORD": strings([b"hey"])})

        assert untimed(server, before, after) == [("shouter", "hash")]

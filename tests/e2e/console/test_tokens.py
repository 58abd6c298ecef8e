"""A model's page shows tokens, by client too, if a language model takes part in its requests."""

import random

import pytest

from harness.browser import NARROW, WIDE, overflows_sideways
from harness.console import running_console
from harness.launch import isolated_environment
from harness.recorded_service import RecordedService
from harness.simulated_llm import Engine, generate, looping_client
from harness.simulated_service import Stage, arrivals, simulate

expect = pytest.importorskip("playwright.sync_api").expect

SECS = 90
READER = "<b>reports</b>"


def chats():
    rng = random.Random(0)
    lengths = {
        "tokens": lambda at: rng.randrange(40, 90),
        "answer": lambda at: rng.randrange(5, 60),
    }
    users = [
        looping_client(0, SECS - 10, client=f"user{n}", cached=32, **lengths) for n in range(7)
    ]
    reader = looping_client(0, SECS - 10, client=READER, tokens=3000)
    return generate(rng, [reader, *users], Engine(slots=2), "chat")


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("state"), random.Random(0)
    recorded = RecordedService(folder, SECS)
    for name in ("chat", "llm", "rank"):
        recorded.load(name)
    recorded.add(chats() + simulate(rng, arrivals(rng, 0, 60, 2), Stage("rank", lambda *_: 0.01)))
    recorded.close()
    with running_console(isolated_environment(folder), "--state-dir", folder) as console:
        yield console


def open_model(page, console, model):
    assert page.goto(console.signed(f"/models/{model}")).ok
    expect(page.locator(".busy")).to_have_count(0)


@pytest.mark.parametrize(("model", "viewport"), [("llm", WIDE), ("chat", NARROW)])
def test_the_heaviest_client_comes_first_with_its_tokens(page, console, model, viewport):
    page.set_viewport_size(viewport)
    open_model(page, console, model)

    sent = 3000 * sum(record.client == READER for record in chats())
    rows = page.locator("#tokens tbody tr")
    expect(rows).to_have_count(8)
    expect(rows.first).to_contain_text(READER)
    expect(rows.first).to_contain_text(f"{sent:,}")
    expect(page.locator("#tokens .figures")).to_contain_text("First token p99")
    expect(page.locator("#diagnosis")).to_contain_text("max_num_seqs")
    assert not overflows_sideways(page)


def test_a_model_without_tokens_has_no_such_section(page, console):
    open_model(page, console, "rank")

    expect(page.locator("#clients")).to_be_visible()
    expect(page.locator("#tokens")).to_have_count(0)

"""What all the console's pages share, in Chromium and against a real server."""

import re
from contextlib import ExitStack

import pytest

from harness import LENIENT, NUMBERS, Client, Server, ints, probe, python_model
from harness.browser import watched_page
from harness.console import console_of

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x onerror=alert(1)></td><script>alert(2)</script>"
MODELS = [
    probe("echo"),
    probe("twice", versions=(1, 2), config="version_policy { all {} }"),
    python_model(
        "fussy",
        NUMBERS,
        f"""
        class TritonPythonModel:
            def execute(self, requests):
                raise ValueError("{MARKUP}")
        """,
    ),
    python_model(
        "crasher",
        NUMBERS,
        """
        import os

        class TritonPythonModel:
            def execute(self, requests):
                os._exit(1)
        """,
    ),
    python_model("broken", NUMBERS, "import no_such_library"),
]
FLAGS = [*LENIENT, "--client-header=x-client"]


@pytest.fixture(scope="module", autouse=True)
def traffic(server):
    body = {"inputs": [{"name": "IN", "datatype": "INT32", "shape": [1], "data": [1]}]}
    for model in ["echo"] * 40 + ["fussy"] * 3:
        server.http.post(f"/v2/models/{model}/infer", json=body, headers={"x-client": MARKUP})


def test_signing_in_leads_to_the_page_that_was_asked_for_and_hides_the_token(
    browser, console, server
):
    with watched_page(browser) as page:
        assert page.goto(f"{console.base}/traces?status=error").status == 401
        page.get_by_label("Debug token").fill(server.token)
        page.keyboard.press("Enter")

        expect(page.locator("#requests")).to_contain_text("execute_raised")
        expect(page).to_have_url(f"{console.base}/traces?status=error")
        assert page.reload().ok


def test_the_time_range_follows_and_the_back_button_retraces(page, console):
    page.goto(console.link)
    page.locator("#range summary").click()
    page.get_by_role("link", name="15m", exact=True).click()
    page.locator("#models").get_by_role("link", name="echo").click()
    page.get_by_role("link", name="Slowest 10%").click()
    expect(page.locator("#selection")).to_be_visible()
    page.get_by_role("link", name="Findings", exact=True).click()

    expect(page).to_have_url(f"{console.base}/findings?since=15m")
    expect(page.locator("#range summary")).to_have_text("Last 15m")
    page.go_back()
    expect(page.locator("#selection")).to_be_visible()
    page.go_back()
    expect(page).to_have_url(f"{console.base}/models/echo?since=15m")
    expect(page.locator("#selection")).to_have_count(0)


def test_the_keyboard_selects_a_region_whose_url_can_be_shared(browser, page, console):
    page.goto(console.signed("/models/echo"))
    page.locator(".heat-plot").focus()

    for key in ["Shift+Home", *["Shift+ArrowDown"] * 40]:
        page.keyboard.press(key)
    expect(page.locator("#heat-readout")).to_contain_text(re.compile(r"^4\d requests of "))
    count = page.locator("#heat-readout").inner_text().split()[0]
    page.keyboard.press("Enter")

    expect(page.locator("#selection .note")).to_contain_text(f"{count} requests of ")
    with watched_page(browser) as colleague:
        colleague.goto(console.link)
        colleague.goto(page.url)
        expect(colleague.locator("#selection .note")).to_contain_text(f"{count} requests of ")


def test_the_slash_key_searches_by_a_clients_own_id(page, console, http_client):
    http_client.infer("echo", {"IN": ints([1])}, request_id="order 17/../b?")
    page.goto(console.link)

    page.keyboard.press("/")
    page.keyboard.type("order 17/../b?\n")

    expect(page).to_have_url(re.compile("/traces/"))
    expect(page.locator("main")).to_contain_text("order 17/../b?")


def test_the_theme_follows_the_system_until_it_is_switched(page, console):
    def is_dark():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 128

    page.emulate_media(color_scheme="dark")
    page.goto(console.link)
    assert is_dark()

    page.get_by_label("Switch the theme").click()
    page.goto(f"{console.base}/findings")

    assert not is_dark()


def test_the_live_tail_shows_a_new_request_and_keeps_the_focus(page, console, http_client):
    page.goto(console.signed("/traces"))
    page.get_by_role("link", name="Follow live").click()
    page.locator("#requests a.mono").first.focus()
    focused = page.locator(":focus").inner_text()

    http_client.infer("echo", {"IN": ints([1])}, request_id="just-now")

    expect(page.locator("#requests tbody tr").first).to_contain_text("just-now")
    expect(page.locator(":focus")).to_have_text(focused)


def test_running_shows_a_request_and_its_line_until_it_ends(page, console, grpc_client, gate):
    page.goto(console.signed("/running"))
    expect(page.locator("#in-progress")).to_contain_text("Nothing is running")

    reply = grpc_client.submit("echo", {"IN": ints([1])}, parameters=gate.parameters)
    expect(page.locator("#in-progress tbody")).to_contain_text(re.compile(r"executing.*\.py:\d+"))
    gate.open()
    reply.result()

    expect(page.locator("#in-progress")).to_contain_text("Nothing is running")


def test_a_model_whose_only_request_hangs_needs_attention(page, tmp_path, gate):
    with (
        Server(tmp_path, [probe("hung")], ["--stall-secs=0.5"]) as server,
        console_of(server) as console,
        Client(server, "grpc") as client,
    ):
        reply = client.submit("hung", {"IN": ints([1])}, parameters=gate.parameters)
        page.goto(console.link)
        problem = page.locator("#attention li", has_text="stall")
        problem.get_by_role("link", name="hung").click()

        expect(page.locator("main")).to_contain_text("No request has ended")
        expect(page.locator("#workers")).to_contain_text("stalled")
        gate.open()
        reply.result()


def test_a_finding_has_its_count_its_line_and_examples_with_markup_as_text(page, console):
    page.goto(console.signed("/findings"))
    page.get_by_role("link", name="execute_raised").click()

    group = page.locator(".finding-group")
    expect(group.locator("dd").first).to_have_text("3")
    expect(group).to_contain_text(f"ValueError: {MARKUP}")
    expect(group.locator("pre").first).to_contain_text("raise ValueError")
    expect(page.locator('#examples td[data-label="Client"]')).to_have_text([MARKUP] * 3)
    expect(page.locator("main img, main script")).to_have_count(0)


def test_one_crash_needs_attention_though_it_makes_no_cause(page, console, http_client):
    with pytest.raises(Exception, match="crasher"):
        http_client.infer("crasher", {"IN": ints([1])})
    page.goto(console.link)

    page.locator("#attention li", has_text="replaced once").get_by_role("link").click()
    page.get_by_role("link", name="Its findings say why").click()

    expect(page.locator("main")).to_contain_text("worker_crashed")


def test_a_model_that_failed_to_load_needs_attention_and_says_why(page, console):
    page.goto(console.link)

    page.locator("#attention").get_by_role("link", name="broken").click()

    expect(page.locator(".notice.error")).to_contain_text("import no_such_library")


def test_a_models_page_has_its_workers_and_its_config(page, console, server, http_client):
    http_client.infer("twice", {"IN": ints([1])})
    page.goto(console.signed("/models/twice"))

    first, second = server.debug("models", model="twice")["models"][0]["workers"]
    row = page.locator("#workers tbody tr")
    expect(row).to_contain_text(re.compile(f"v1 .*pid {first['pid']}.*v2 .*pid {second['pid']}"))
    expect(row.locator('[data-label="Calls"]')).to_have_text("1")
    expect(page.locator("#config pre")).to_contain_text('name: "twice"')


def test_a_server_that_stops_is_reported_and_its_return_is_noticed(browser, tmp_path):
    with ExitStack() as stack:
        watching, arriving = (stack.enter_context(watched_page(browser)) for _ in range(2))
        with Server(tmp_path, MODELS[:3]) as first, Client(first, "http") as client:
            console = stack.enter_context(console_of(first))
            watching.goto(console.link)
            expect(watching.locator("main")).to_contain_text("There is no request in this time")
            with pytest.raises(Exception, match="ValueError"):
                client.infer("fussy", {"IN": ints([1])})

        expect(watching.get_by_role("alert")).to_contain_text("The server does not answer")
        assert arriving.goto(console.signed("/findings")).status == 503
        expect(arriving.locator("main")).to_contain_text("--state-dir")

        stack.enter_context(Server(tmp_path, MODELS[:3], ports=first.ports))
        expect(watching.get_by_role("alert")).to_be_hidden()
        expect(arriving.locator("#earlier")).to_contain_text("execute_raised")

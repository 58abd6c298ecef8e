"""The console's guards and pages, called in memory on a small state folder."""

import asyncio
import html
import random
import re
from urllib.parse import quote

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clearspan.console.access import ConsoleAccess
from clearspan.console.application import console_application
from clearspan.readers.folder import FolderReader
from harness.recorded_service import RecordedService
from harness.simulated_service import Stage, arrivals, simulate

TOKEN = "s3cret+token/="
BEARER = {"Authorization": f"Bearer {TOKEN}"}
MARKUP = "<img src=x onerror=\"a('b')\">&amp;\u202e #?%"
PAGES = ["/", "/models/plain", "/traces", "/findings", "/running"]


@pytest.fixture(scope="module")
def records():
    rng = random.Random(0)
    requests = arrivals(rng, 0, 30, 4, client=lambda at: rng.choice(["web", MARKUP]))
    step = Stage(MARKUP, lambda r, _: 0.2, 8, fails=lambda r: r.client == MARKUP, noise=1)
    return simulate(rng, requests, step, model="plain")


@pytest.fixture(scope="module")
def fetch(tmp_path_factory, records):
    folder = tmp_path_factory.mktemp("state")
    recorded = RecordedService(folder, 40)
    recorded.load("plain")
    recorded.load(MARKUP, config=f"# {MARKUP}")
    recorded.load(MARKUP, 20, "2", f"# {MARKUP} again")
    recorded.add(records)
    access = ConsoleAccess(TOKEN, ["Console.Example.com"])
    transport = httpx.ASGITransport(console_application(lambda: FolderReader(folder), access))

    async def send(method, path, headers):
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await client.request(method, path, headers=headers)

    return lambda path, headers=BEARER, method="GET": asyncio.run(send(method, path, headers))


def links(response):
    return [
        html.unescape(url)
        for url in re.findall(r' href="(/[^"]*)"', response.text)
        if "/static/" not in url
    ]


@pytest.mark.parametrize("path", [*PAGES, "/traces/abcd", "/search?id=1", "/nowhere"])
@pytest.mark.parametrize(
    "headers", [{}, {"Authorization": "Bearer wrong"}, {"Cookie": f"token={TOKEN}"}]
)
def test_every_page_needs_the_token(fetch, path, headers):
    response = fetch(path, headers)

    assert response.status_code == 401
    assert "Debug token" in response.text and "State folder" not in response.text


def test_the_token_in_a_link_leaves_a_cookie_that_is_not_the_token(fetch):
    response = fetch(f"/traces?status=ok&token={quote(TOKEN, safe='')}", {})

    cookie = response.headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie
    assert "s3cret" not in cookie + response.text
    assert fetch("/", {"Cookie": cookie.partition(";")[0]}).status_code == 200


def test_a_wrong_token_is_called_wrong_and_leaves_nothing(fetch):
    response = fetch("/?token=%C3%A9", {})

    assert (response.status_code, "set-cookie" in response.headers) == (401, False)
    assert "That token is wrong" in response.text


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *(
            (host, 200)
            for host in ("127.0.0.1:8003", "[::1]:9", "LOCALHOST", "console.example.com.:443")
        ),
        *(
            (host, 403)
            for host in (
                "other.example.com",
                "localhost.example.com",
                "127.0.0.1.example.com",
                "",
                "[",
            )
        ),
    ],
)
def test_only_known_host_names_are_answered(fetch, host, status):
    assert fetch("/running", BEARER | {"Host": host}).status_code == status


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
def test_it_only_reads(fetch, method):
    assert fetch("/", method=method).status_code == 405


@pytest.mark.parametrize("headers", [{}, BEARER])
def test_every_answer_forbids_inline_code_and_other_hosts(fetch, headers):
    policy = fetch("/", headers).headers["content-security-policy"]

    assert "default-src 'none'" in policy
    assert set(re.findall(r" ([^ ;]+)(?=;|$)", policy)) == {"'none'", "'self'"}


def test_every_link_leads_to_a_page_on_which_users_text_is_text(fetch):
    """It follows one link of each kind, and the time range must follow too."""
    seen, waiting, with_markup = set(), ["/?since=15m"], 0
    for url in waiting:
        response = fetch(url)
        assert response.status_code == 200, url
        assert "<img src=x" not in response.text and "\u202e" not in response.text, url
        with_markup += "&lt;img src=x" in response.text
        body = re.sub(r'<details id="range".*?</details>', "", response.text)
        for link in links(httpx.Response(200, text=body)):
            assert "since=" in link, (url, link)
            kind = re.sub(r"[0-9a-f]{16}|=[^&]*", "", link)
            if kind not in seen and len(seen) < 60:
                seen.add(kind)
                waiting.append(link)
    assert with_markup > 10
    assert any(url.startswith("/models/%3Cimg") for url in waiting)


@pytest.mark.parametrize("query", ["", "max=200ms", "status=error"])
def test_paging_lists_each_request_once(fetch, records, query):
    listed, url = [], f"/traces?{query}"
    while url:
        response = fetch(url)
        listed += re.findall(r'href="/traces/(\w+)" class="name"', response.text)
        url = next(
            (
                link
                for link in links(response)
                if "before=" in link
                and f'"{html.escape(link)}" class="button">Older' in response.text
            ),
            None,
        )

    wanted = {"": records, "status=error": [r for r in records if r.error]}.get(query)
    wanted = wanted or [r for r in records if r.end_ns - r.start_ns <= 200 * 10**6]
    assert sorted(listed) == sorted(record.span_id for record in wanted)


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/?since=yesterday", 400, "is not an age like 10m"),
        ("/?since=1m&until=2m", 400, "ends before it begins"),
        ("/traces?min=5", 400, "is not a duration like 250ms"),
        ("/traces?status=bad", 400, "expected one of ok"),
        ("/models/plain?min=2s&max=1s", 400, "ends before it begins"),
        ("/models/plian", 404, "Did you mean"),
        ("/traces/ffffffff", 404, "No recorded request has that ID"),
        ("/traces/%20", 404, "No recorded request has that ID"),
        ("http://localhost//other.invalid/x", 404, 'href="/other.invalid/x?since=5m"'),
        ("/findings?code=nothing", 200, "No finding has that code"),
        ("/models/plain?min=1h", 200, "Select a larger one"),
    ],
)
def test_a_url_that_cannot_be_shown_says_why(fetch, path, status, words):
    response = fetch(path)

    assert (response.status_code, words in response.text) == (status, True)


@pytest.mark.parametrize(
    ("typed", "target"),
    [
        ("plain", "/models/plain"),
        ("stall", "/findings?code=stall"),
        ("+abcd+", "/traces/abcd"),
        ("", "/traces"),
        ("&status=error&path=x", "/traces?status=error&path=x"),
    ],
)
def test_the_search_box_takes_a_model_a_code_or_an_id(fetch, typed, target):
    assert fetch(f"/search?id={typed}").headers["location"] == target


VALUES = st.sampled_from(
    [
        "0",
        "1",
        "0ms",
        "1us",
        "999999999999w",
        "9999-12-31",
        "0001-01-01",
        "23:59",
        "9" * 19,
        "\x00",
        "diagnosis",
    ]
)
NAMES = st.sampled_from(
    [
        "since",
        "until",
        "from",
        "to",
        "min",
        "max",
        "before",
        "sort",
        "q",
        "code",
        "model",
        "part",
        "failed",
    ]
)


@settings(max_examples=80)
@given(st.sampled_from(PAGES), st.dictionaries(NAMES, VALUES | st.text(max_size=4), max_size=3))
def test_no_parameter_breaks_a_page(fetch, path, parameters):
    assert fetch(str(httpx.URL(path, params=parameters))).status_code in (200, 400)

"""Times each page of the console in Chromium, with a million requests recorded for 150 models.

    .venv/bin/python benchmarks/console.py [--keep DIR]

Simulated requests go into a real trace store and history, as in history.py. A real server then
opens that folder. A page counts as usable when it has loaded, and as complete when nothing on it
is still loading. The first visit to each page is the one that is timed, so nothing is cached.
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

from history import SECONDS, stage, traffic
from loads import serving

from clearspan.storage.history.compaction import compact
from clearspan.storage.history.sqlite_history import SqliteHistory
from harness.browser import chromium, watched_page
from harness.console import console_of, running_console
from harness.recorded_service import RecordedService
from harness.simulated_service import SECOND_NS, simulate

TARGET_SECS = 1.5
PERIOD_SECS = 10  # A server with this many models in use writes a summary this often.
DEPLOY_SECS = 600
SEARCH_RATE, OTHER_RATE = 712, 2
OTHERS = [f"recommendation_candidate_scorer_v2_region_{number:03}" for number in range(146)]


def fill(folder):
    """Store an ensemble with a bad deploy and rare failures, beside many healthy models."""
    rng, count, recorded = random.Random(0), 0, RecordedService(folder, SECONDS)
    rank = stage("rank", lambda r: 0.004 if r.at < DEPLOY_SECS else 0.016)
    rank.instances, rank.version = 48, lambda request: "1" if request.at < DEPLOY_SECS else "2"
    tokenize = stage("tokenize", lambda r: 0.001, fails=lambda r: rng.random() < 0.001)
    stages = tokenize, rank, stage("format", lambda r: 0.001)
    for name in ("search", "tokenize", "rank", "format", *OTHERS):
        recorded.load(name)
    recorded.load("rank", DEPLOY_SECS, "2")
    for start in range(0, SECONDS, PERIOD_SECS):
        end = start + PERIOD_SECS
        records = simulate(rng, traffic(rng, start, end, SEARCH_RATE), *stages, model="search")
        for name in OTHERS:
            requests = traffic(rng, start, end, OTHER_RATE)
            records += simulate(rng, requests, stage(name, lambda r: 0.01))
        recorded.add(records, PERIOD_SECS)
        count += len(records)
    list(compact(recorded.history, recorded.start_ns + SECONDS * SECOND_NS))
    recorded.close()
    return count


def pages_of(server):
    def example(**query):
        return server.debug("traces", limit=1, **query)["traces"][0]["span_id"]

    early_ns = server.debug("overview")["first_ns"] + 10 * SECOND_NS
    return {
        "Overview": "/",
        "Model": "/models/search?since=2h",
        "Model, with a selection": "/models/search?since=3h&min=60ms",
        "Model, with rare outliers selected": "/models/search?since=4h&min=300ms",
        "Requests": "/traces",
        "Requests, filtered": "/traces?model=search&client=tenant-3&min=40ms",
        "Requests, with a filter that none passes": "/traces?client=nobody",
        "Request, a recent one": f"/traces/{example(model='search', status='ok')}",
        "Request, a failed one": f"/traces/{example(status='error', kind='http')}",
        "Request, an old one": f"/traces/{example(model='search', until_ns=early_ns)}",
        "Findings": "/findings",
        "Running": "/running",
    }


def time_pages(browser, console, pages):
    """Return the longest that any page took to be usable."""
    worst = 0
    for name, path in pages.items():
        with watched_page(browser) as page:
            started = time.monotonic()
            assert page.goto(console.signed(path)).ok, name
            usable = time.monotonic() - started
            if path == "/":
                page.wait_for_selector("#attention li", timeout=300_000)
                print(
                    f"  The overview names the bad deploy after {time.monotonic() - started:.2f} s"
                )
            elif path.startswith("/traces/"):
                page.wait_for_selector("#why .busy", state="detached")
                print(f"  The next page says why after {time.monotonic() - started:.2f} s")
            page.wait_for_selector(".busy", state="detached", timeout=300_000)
            complete = time.monotonic() - started
            assert page.complaints == []
        print(f"  {name:<42} usable in {usable:.2f} s, complete in {complete:.2f} s")
        worst = max(worst, usable)
    return worst


def measure(folder):
    if not SqliteHistory(folder, None).exists():
        print(f"{fill(folder):,} requests to {len(OTHERS) + 4} models")
    flags = ["--state-dir", str(folder), "--max-store-bytes=2GiB"]
    with chromium() as browser:
        with serving(flags=flags) as server, console_of(server) as console:
            print("From a running server:")
            pages = pages_of(server)
            worst = time_pages(browser, console, pages)
        with running_console(server.env, "--state-dir", folder) as console:
            print("From the stopped server's folder:")
            return max(worst, time_pages(browser, console, pages))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--keep", type=Path, metavar="DIR", help="fill or reuse this state folder")
    with tempfile.TemporaryDirectory() as scratch:
        worst = measure((parser.parse_args().keep or Path(scratch)).absolute())
    print("all at target" if worst <= TARGET_SECS else f"missed: a page took {worst:.2f} s")
    return int(worst > TARGET_SECS)


if __name__ == "__main__":
    sys.exit(main())

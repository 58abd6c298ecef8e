"""The console on a stopped server's folder, with many models, long names and a large ensemble."""

import random

import pytest

from harness import ensemble, step
from harness.browser import NARROW, WIDE, overflows_sideways, overlapping_labels
from harness.console import running_console
from harness.launch import isolated_environment
from harness.recorded_service import RecordedService
from harness.simulated_service import Stage, arrivals, simulate

expect = pytest.importorskip("playwright.sync_api").expect

SECS, DEPLOY_SECS = 240, 150
PIPELINE = "recommendation_candidate_scorer_v2_pipeline_0"
NAMES = [f"recommendation_candidate_scorer_v2_region_{number:03}" for number in range(149)]
STEPS, SLOW_STEP = NAMES[:20], NAMES[13]
CLIENTS = ["web", "mobile", "nightly-export-of-the-recommendation-team"]


def pipeline_config():
    """Four branches of four steps lie between a first step and a tail of three."""
    feeds = {0: ["IN"], 17: ["T4", "T8", "T12", "T16"]} | {n: ["T0"] for n in (1, 5, 9, 13)}
    steps = (
        step(name, {f"X{t}": t for t in feeds.get(n, [f"T{n - 1}"])}, {"Y": f"T{n}"})
        for n, name in enumerate(STEPS)
    )
    return ensemble(PIPELINE, "", *steps).config


def record(folder):
    rng, recorded = random.Random(1), RecordedService(folder, SECS)
    for name in NAMES:
        recorded.load(name, config='backend: "python"\nmax_batch_size: 8\n')
    recorded.load(PIPELINE, config=pipeline_config())
    recorded.load(SLOW_STEP, DEPLOY_SECS, "2", 'backend: "python"\nmax_batch_size: 4\n')
    stages = [Stage(name, lambda request, _: 0.001, 2) for name in STEPS]
    stages[13].secs = lambda request, _: 0.002 if request.at < DEPLOY_SECS else 0.06
    stages[13].version = lambda request: "1" if request.at < DEPLOY_SECS else "2"
    stages[2].fails = lambda request: rng.random() < 0.004
    requests = arrivals(rng, 0, SECS, 6, client=lambda at: rng.choice(CLIENTS))
    records = simulate(rng, requests, *stages, model=PIPELINE)
    for name in NAMES[20:]:
        records += simulate(rng, arrivals(rng, 0, SECS, 0.2), Stage(name, lambda r, _: 0.01))
    recorded.add(records, 10)
    recorded.close()


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    record(folder)
    with running_console(isolated_environment(folder), "--state-dir", folder) as console:
        yield console


def open_fully(page, console, path):
    assert page.goto(console.signed(path)).ok
    expect(page.locator(".busy")).to_have_count(0, timeout=120_000)


def test_the_overview_names_every_model_whole_and_the_one_problem_once(page, console):
    open_fully(page, console, "/")

    names = page.locator("#models td:first-child a").all_inner_texts()
    assert sorted(names) == sorted([PIPELINE, *NAMES])
    assert set(names[:2]) == {PIPELINE, SLOW_STEP}
    (problem,) = page.locator("#attention li").all_inner_texts()
    assert problem.startswith(PIPELINE) and f"{SLOW_STEP} version 2 takes" in problem


def test_the_models_can_be_filtered_and_sorted(page, console):
    open_fully(page, console, "/")
    page.get_by_label("Filter the models").fill("REGION_01")
    page.keyboard.press("Enter")
    names = page.locator("#models td:first-child a")
    expect(names).to_have_count(10)

    page.get_by_role("link", name="Model", exact=True).click()

    expect(names).to_have_text(NAMES[10:20])


def test_a_graph_of_twenty_steps_marks_its_bottleneck(page, console):
    open_fully(page, console, f"/models/{PIPELINE}")

    steps = page.locator("#steps svg a")
    assert sorted(link.get_attribute("href") for link in steps.all()) == [
        f"/models/{name}" for name in STEPS
    ]
    expect(steps.filter(has_text="bottleneck")).to_have_attribute("href", f"/models/{SLOW_STEP}")
    expect(page.locator("#changes ins")).to_have_text("+max_batch_size: 4")


@pytest.mark.parametrize("viewport", [WIDE, NARROW], ids=["wide", "narrow"])
@pytest.mark.parametrize(
    "path",
    [
        "/",
        f"/models/{PIPELINE}?min=50ms",
        f"/models/{SLOW_STEP}",
        "/traces",
        "/findings",
        "/running",
    ],
)
def test_nothing_sticks_out_and_no_label_covers_another(page, console, viewport, path):
    page.set_viewport_size(viewport)

    open_fully(page, console, path)

    assert not overflows_sideways(page)
    assert overlapping_labels(page) == []


def test_a_range_with_no_request_leads_to_the_last_one_that_has_some(page, console):
    open_fully(page, console, f"/models/{PIPELINE}?since=2020-01-01&until=2020-01-02")

    page.get_by_role("link", name="Show that hour").click()

    expect(page.locator(".heat-plot")).to_be_visible()


def test_a_folder_says_that_it_has_nothing_running(page, console):
    open_fully(page, console, "/running")

    expect(page.locator("main")).to_contain_text("clearspan ui --url")

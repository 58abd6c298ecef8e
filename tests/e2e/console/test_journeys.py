"""From the demo's one link to the cause of each of its faults, as a person would click."""

import json
import math
import re

import pytest

from harness.demo import running_demo

expect = pytest.importorskip("playwright.sync_api").expect
# The demo's causes are differences in time, which a busy neighbour could hide.
pytestmark = pytest.mark.serial


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with running_demo(tmp_path_factory.mktemp("demo"), "--deploy-after=3") as demo:
        yield demo


@pytest.fixture
def overview(page, demo):
    page.goto(demo.console.link)
    return page


def drag(page, start, end):
    """Drag over the heat map, between two points that are given as shares of its size."""
    box = page.locator(".heat-plot").bounding_box()
    for (across, down), press in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])
        press()


def column_after_the_marker(page):
    """The middle of the first column wholly after the marker, as a share of the map's width."""
    plot = page.locator(".heat-plot")
    columns = len(json.loads(plot.get_attribute("data-grid"))["counts"])
    marker = float(plot.locator(".marker").get_attribute("x1").rstrip("%")) / 100
    return (math.floor(marker * columns) + 1.5) / columns


def test_a_failed_request_leads_to_the_line_that_made_the_bad_tensor(overview):
    page = overview

    page.locator("#faults").get_by_role("link", name="byte_size_mismatch").click()

    expect(page).to_have_url(re.compile(r"/traces/[0-9a-f]{16}$"))
    expect(page.locator("main")).to_contain_text("models/word_counter/1/model.py:")
    expect(page.locator("main")).to_contain_text('pb_utils.Tensor("COUNTS"')
    expect(page.locator("#comparison .notice")).to_contain_text("COUNTS")


def test_a_bad_deploy_leads_to_its_version_and_its_line(overview):
    page = overview
    problem = page.locator("#attention li", has_text="ranker version 2 takes")

    problem.get_by_role("link", name="search").click()

    expect(page.locator(".heat-markers")).to_contain_text("ranker version 2 was deployed")
    expect(page.locator("#diagnosis")).to_contain_text("Roll ranker back to version 1")
    expect(page.locator("#steps a", has_text="bottleneck")).to_contain_text("ranker")
    # The marker's own column also holds requests from just before the deploy.
    drag(page, (column_after_the_marker(page), 0.01), (0.999, 0.99))
    expect(page.locator("#selection tbody tr").first).to_contain_text("ranker version 2")

    page.locator("#selection a.mono").first.click()
    expect(page.locator("main")).to_contain_text("models/ranker/2/model.py:")


def test_a_heavy_client_leads_to_its_name_its_inputs_and_those_who_waited(overview):
    page = overview
    problem = page.locator("#attention li", has_text="Client archive-import")

    problem.get_by_role("link", name="spell_checker").click()

    expect(page.locator("#diagnosis .cause").first).to_contain_text("other clients wait")
    expect(page.locator("#clients tbody tr").first).to_contain_text("archive-import")
    page.locator("#diagnosis p", has_text="Requests that waited").get_by_role("link").first.click()
    expect(page.locator("main")).to_contain_text("waiting for a free instance of spell_checker")

    page.go_back()
    page.locator("#clients").get_by_role("link", name="archive-import").click()
    clients = page.locator('#requests td[data-label="Client"]')
    expect(clients.first).to_be_visible()
    assert set(clients.all_inner_texts()) == {"archive-import"}

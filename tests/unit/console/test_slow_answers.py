"""A page is shown without an answer that is slow, and the browser gets it afterwards."""

import random
import threading
from collections import Counter

import pytest

from clearspan.console.pages.model import model_page
from clearspan.console.pages.overview import overview_page
from clearspan.console.pages.request import request_page
from clearspan.console.recent_answers import RecentAnswers
from clearspan.console.visit import Visit
from clearspan.readers.base import ReadError
from clearspan.readers.folder import FolderReader
from clearspan.render.html.elements import element
from harness import TIMEOUT, wait_until
from harness.recorded_service import RecordedService
from harness.simulated_service import Stage, arrivals, simulate

SLOW_ROUTES = ("diagnosis", "surroundings")
FOR_EVER = 10**6


class HeldReader(FolderReader):
    def __init__(self, folder):
        super().__init__(folder)
        self.released, self.asked = threading.Event(), Counter()
        self.problem = ""

    def get(self, path, **query):
        if (route := path.partition("/")[0]) in SLOW_ROUTES:
            self.asked[route] += 1
            assert self.released.wait(TIMEOUT)
            if self.problem:
                raise ReadError(self.problem)
        return super().get(path, **query)


@pytest.fixture
def reader(tmp_path):
    rng, recorded = random.Random(0), RecordedService(tmp_path, 70)
    stage = Stage(
        "m", lambda r, _: 0.002 if r.at < 30 else 0.04, 8, lambda r: str(1 + (r.at >= 30))
    )
    recorded.add(simulate(rng, arrivals(rng, 0, 60, 4), stage))
    reader = HeldReader(tmp_path)
    yield reader
    reader.released.set()


@pytest.mark.parametrize(
    ("kind", "at_once", "afterwards"),
    [
        ("overview", "0 of 1 models", "version 2 takes"),
        ("model", "Slowest 1%", "version 2 takes"),
        ("request", "Waterfall", "version 2 replaced version 1"),
    ],
)
@pytest.mark.parametrize("problem", ["", "The helper died."])
def test_the_slow_answer_or_its_failure_follows(reader, kind, at_once, afterwards, problem):
    reader.problem, afterwards = problem, problem or afterwards
    id = reader.get("traces", limit=1)["traces"][0]["span_id"]
    quick, slow = RecentAnswers(FOR_EVER), RecentAnswers(FOR_EVER)
    page = {
        "overview": lambda visit: overview_page(visit, quick, slow),
        "model": lambda visit: model_page(visit, "m", slow),
        "request": lambda visit: request_page(visit, id, slow),
    }[kind]

    def show(part=""):
        return element("main", *page(Visit(reader, "/", {}, part)).content)

    first = show()
    text = "".join(first.itertext())
    assert at_once in text and afterwards not in text

    reader.released.set()
    part = first.find(".//*[@data-refresh-url]").get("id")
    wait_until(lambda: afterwards in "".join(show(part).itertext()), "the answer has come")
    assert problem or reader.asked.total() == 1
    assert at_once in "".join(show().itertext()) or kind == "overview"

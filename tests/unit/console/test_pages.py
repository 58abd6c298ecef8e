"""What the console's pages say about histories that are easy to misread."""

import random

import pytest

from clearspan.console.pages.model import model_page
from clearspan.console.pages.overview import overview_page
from clearspan.console.recent_answers import RecentAnswers
from clearspan.console.visit import Visit, time_parameter
from clearspan.readers.base import ReadError
from clearspan.readers.folder import FolderReader
from clearspan.readers.server import ServerReader
from clearspan.render.html.elements import element
from harness.recorded_service import RecordedService
from harness.simulated_service import SECOND_NS, Stage, arrivals, simulate


@pytest.fixture
def recorded(tmp_path):
    """Record 3,000 s of a model that fails in the first and the last 100 s."""
    rng, service = random.Random(0), RecordedService(tmp_path, 3000)
    step = Stage("m", lambda *_: 0.005, fails=lambda request: not 100 < request.at < 2900)
    service.load("m")
    service.add(simulate(rng, arrivals(rng, 0, 3000, 0.1), step))
    return service


def at(recorded, secs):
    return time_parameter(recorded.start_ns + secs * SECOND_NS)


@pytest.mark.parametrize(("since", "is_listed"), [(0, True), (1000, False)])
def test_a_fault_is_listed_only_in_a_range_that_had_it(tmp_path, recorded, since, is_listed):
    parameters = {"since": at(recorded, since), "until": at(recorded, 2000)}
    visit = Visit(FolderReader(tmp_path), "/", parameters)

    page = element("main", *overview_page(visit, RecentAnswers(0), RecentAnswers(0)).content)

    assert ("execute_raised" in "".join(page.find(".//*[@id='faults']").itertext())) == is_listed


def test_the_comparison_of_a_deploy_ends_at_its_quick_rollback(tmp_path, recorded):
    recorded.load("m", 1500, "2")
    recorded.load("m", 1650, "1")

    view = model_page(Visit(FolderReader(tmp_path), "/models/m", {}), "m", RecentAnswers(0))

    (link,) = element("main", *view.content).findall(".//ol[@class='heat-markers']//a")
    assert f"from={at(recorded, 1500)}&until={at(recorded, 1650)}" in link.get("href")


def test_an_answer_that_crashes_is_logged_and_counts_as_failed(tmp_path, caplog):
    class CrashingReader(FolderReader):
        def get(self, path, **query):
            raise ValueError("a bug")

    answers, visit = RecentAnswers(60), Visit(CrashingReader(tmp_path), "/", {})

    with pytest.raises(ReadError, match="a bug"):
        answers.of_model(visit, "diagnosis", "m").result()

    assert answers.due(visit, ["m"]) == []
    assert "ValueError: a bug" in caplog.text


def test_a_suggested_command_has_no_password_from_the_url():
    reader = ServerReader("http://ann:hunter2@127.0.0.1:9000/base", None)

    assert reader.flags == " --url http://127.0.0.1:9000/base"

"""An answer that ignores its input is a fault. One that is only usual is not."""

import numpy as np
import pytest

from harness.sampled_worker import SampledWorker

pytestmark = pytest.mark.usefixtures("clock")
SATURATED = {"odds": np.float32([1, 0])}


def warnings_after(count, answer, *, scale=1, worker=None):
    """Send random inputs. `answer` makes the outputs from a call's number and a generator."""
    worker, rng = worker or SampledWorker(), np.random.default_rng(0)
    for number in range(count):
        worker.call({"X": np.float32(scale * rng.random(200))}, answer(number, rng))
    return worker.warnings()


def test_it_is_reported_once_with_the_range_of_what_went_in():
    (finding,) = warnings_after(400, lambda *_: SATURATED, scale=255)

    assert (finding.code, finding.context["tensor"]) == ("constant_output", "odds")
    assert finding.context["input_ranges"]["X"] == pytest.approx([1, 254], abs=1)
    assert "divided by 255" in finding.hint


def test_inputs_that_are_no_pixels_get_no_advice_on_pixels():
    (finding,) = warnings_after(150, lambda *_: SATURATED, scale=30_000)

    assert "255" not in finding.hint


def test_it_holds_no_range_under_redact():
    worker = SampledWorker(redact=True)

    (finding,) = warnings_after(150, lambda *_: SATURATED, scale=255, worker=worker)

    assert "25" not in f"{finding.message} {finding.hint} {finding.context}"


def test_a_model_that_gets_stuck_later_is_reported():
    def answer(number, rng):
        return {"Y": np.float32(rng.random(8) if number < 100 else range(8))}

    assert len(warnings_after(260, answer)) == 1


def test_requests_with_different_rows_are_compared_by_a_row():
    worker, rng = SampledWorker(max_batch_size=8), np.random.default_rng(0)
    for rows in rng.integers(1, 5, 150):
        worker.call({"X": rng.random((rows, 4))}, {"Y": np.tile([0.25, 0.75], (rows, 1))})

    assert len(worker.warnings()) == 1


def test_a_dead_embedding_is_reported_beside_a_count_that_varies():
    def answer(number, _):
        return {"embedding": np.linspace(0, 1, 64), "tokens": np.int32([number])}

    assert len(warnings_after(150, answer)) == 1


def test_a_saturated_score_is_reported_early_only_if_the_input_explains_it():
    score = {"score": np.float32([1])}

    assert len(warnings_after(150, lambda *_: score, scale=255)) == 1
    assert warnings_after(1000, lambda *_: score) == []


def sparse_mask(number, _):
    mask = np.zeros(1 << 17, np.float32)
    mask[1 + 9 * (number % 50)] = 1  # The thinned copy has only every ninth element.
    return {"mask": mask}


HEALTHY = {
    "a usual label": lambda n, rng: {"one_hot": np.float32([0, 1] if n % 400 == 60 else [1, 0])},
    "an integer label": lambda n, rng: {"label": np.int64([3])},
    "a label with its score": lambda n, rng: {"label": np.float32([0]), "score": rng.random(1)},
    "no detections": lambda n, rng: {"boxes": np.zeros((10, 4)), "count": np.int32([0])},
    "no detections, counted in a float": lambda n, rng: {
        "boxes": np.zeros((10, 4)),
        "count": np.float32([0]),
    },
    "no detections, padded with -1": lambda n, rng: {
        "boxes": np.zeros((10, 4)),
        "classes": np.full(10, -1, np.int32),
    },
    "a forest that is sure of its usual label": lambda n, rng: {
        "label": np.int64([0]),
        "odds": np.float32([1, 0]),
    },
    "only padding": lambda n, rng: {"boxes": np.full((25, 4), -1.0)},
    "an empty answer": lambda n, rng: {"boxes": np.zeros((0, 4))},
    "anchors": lambda n, rng: {"anchors": np.linspace(0, 1, 64), "offsets": rng.random(64)},
    "a scale beside an image": lambda n, rng: {
        "image": rng.integers(0, 255, 64, np.uint8),
        "scale": np.float32([0.5, 0.5]),
    },
    "a mask beside tokens": lambda n, rng: {"ids": rng.integers(0, 99, 64), "mask": np.ones(64)},
    "a confidence beside text": lambda n, rng: {
        "text": np.array([b"%d" % n], object),
        "confidence": np.float32([0.9]),
    },
    "a sparse mask": sparse_mask,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_that_mostly_gives_one_answer_is_left_alone(name):
    assert warnings_after(500, HEALTHY[name]) == []


def test_the_same_few_inputs_prove_nothing():
    worker = SampledWorker()
    for number in range(500):
        worker.call({"X": np.full(200, number % 20, np.float32)}, SATURATED)

    assert worker.warnings() == []


def test_one_photo_under_many_ids_proves_nothing():
    worker, photo = SampledWorker(), np.random.default_rng(0).random(200)
    for number in range(200):
        inputs = {"photo": photo, "id": np.array([b"%036d" % number], object)}
        worker.call(inputs, {"odds": np.float32([0.25, 0.75])})

    assert worker.warnings() == []


def test_a_first_row_that_every_request_shares_proves_nothing():
    """A client may send its query first, and then the documents to compare with it."""
    worker, rng = SampledWorker(max_batch_size=8), np.random.default_rng(0)
    for _ in range(200):
        rows = np.vstack([np.linspace(0, 1, 32), rng.random((3, 32))])
        worker.call({"X": rows}, {"embeddings": 2 * rows})

    assert worker.warnings() == []

"""Many images down one compressed stream, to a real vision-language model."""

import base64
import io
import queue
import re

import numpy as np
import pytest
from PIL import Image

from harness import strings

from .support import COLOR_PROMPT, START_SECS, greedy, inputs

COLORS = {"red": (220, 20, 20), "green": (20, 180, 20), "blue": (20, 20, 220)}


def noisy_image(random, color):
    """Noise keeps the files large, so that deflate has work to do."""
    height, width = random.integers(16, 1200, 2)
    pixels = np.add(COLORS[color], random.integers(-15, 15, (height, width, 3))).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, random.choice(["PNG", "JPEG"]))
    return base64.b64encode(file.getvalue())


@pytest.mark.slow
def test_fifty_images_are_answered_with_a_quiet_log(server, grpc_client):
    random, events = np.random.default_rng(6), queue.SimpleQueue()
    colors = random.choice(list(COLORS), 50)
    log_before, findings_before = server.log(), server.findings()

    client = grpc_client.raw
    client.start_stream(
        lambda result, error: events.put((result, error)), compression_algorithm="deflate"
    )
    for index, color in enumerate(colors):
        image = strings([noisy_image(random, color)])
        request = inputs(COLOR_PROMPT, greedy(8), "exclude_input_in_output", image=image)
        client.async_stream_infer("vision", grpc_client.inputs(request), request_id=str(index))
    answers = {}
    for _ in colors:
        result, error = events.get(timeout=START_SECS)
        assert error is None
        answers[int(result.get_response().id)] = result.as_numpy("text_output")[0].decode().lower()
    client.stop_stream()

    # Now and then the model has not come to the color within its few tokens. None is another's.
    named = [COLORS.keys() & re.findall(r"\w+", answers[index]) for index in range(50)]
    assert all(answers.values())
    assert all(names <= {color} for names, color in zip(named, colors, strict=True))
    assert sum(map(bool, named)) >= 40
    assert server.log().removeprefix(log_before) == ""
    assert server.findings() == findings_before

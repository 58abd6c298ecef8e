"""The check of a request's media. It needs Pillow, but no server."""

import base64

import pytest

from clearspan_engines.vllm.media import check_media
from clearspan_engines.vllm.request import Unacceptable

URL = "http://images.test/cat.png"


def chat(part):
    return {"messages": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        (chat({"image_url": {"url": URL}}), "messages[0].content[0].image_url.url"),
        (chat({"audio_url": URL}), "messages[0].content[0].audio_url"),
        ({"input": [{"output": [{"image_url": URL}]}]}, "input[0].output[0].image_url"),
        ({"query": {"content": [{"video_url": {"url": URL}}]}}, "query.content[0].video_url.url"),
    ],
)
def test_a_url_is_refused_wherever_it_stands_unless_its_host_is_allowed(fields, path):
    check_media(fields, ["images.test"])
    with pytest.raises(Unacceptable) as refusal:
        check_media(fields, ["test", "other.images.test"])

    assert refusal.value.parameter == path


def test_a_url_in_text_or_in_a_tools_definition_is_no_medium():
    fields = chat({"type": "text", "text": URL}) | {"tools": [{"image_url": {"url": URL}}]}

    assert check_media(fields, []) is None


def test_an_image_that_pillow_would_hand_to_another_program_is_refused():
    postscript = base64.b64encode(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n").decode()

    with pytest.raises(Unacceptable, match="format is unknown"):
        check_media(chat({"image_url": f"DATA:image/png;base64,{postscript}"}), [])

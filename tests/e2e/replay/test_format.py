"""A capture of format version 1 opens whole. Never make the sample again."""

import shutil
from pathlib import Path

from clearspan.storage.captures import Answers, Capture, CapturedCall, CaptureStore, decode_capture
from clearspan_engines.protocol.frames import Options
from clearspan_engines.protocol.tensors import Tensor
from harness import ints, pack, strings


def test_version_1(tmp_path):
    shutil.copy(Path(__file__).with_name("format-1") / "captures.sqlite", tmp_path)
    numbers = Tensor("IN", "INT32", (1, 2), pack(ints([1, 2])))
    text = Tensor("TEXT", "BYTES", (1, 1), pack(strings([b"\xff\0"])))
    options = Options(
        "order-17", {"mood": "é", "n": 3, "hot": True, "t": 0.5}, "chat-1", 1, 2, 5000
    )
    answers = Answers()
    answers.add([Tensor("OUT", "INT32", (1,), bytes(4))])  # so the checksum is part of the format
    request = (
        "pipeline",
        "1",
        "models/pipeline",
        True,
        [numbers, text],
        ("OUT",),
        options,
        answers,
    )
    step = ("divide", "2", "models/divide", False, [numbers], (), options, Answers())

    capture = decode_capture(CaptureStore(tmp_path).read("00f067aa0ba902b7"))

    assert capture == Capture(
        "00f067aa0ba902b7",
        CapturedCall(*request, start_ns=100, blamed=True),
        streaming=True,
        steps={"divide": CapturedCall(*step, 200, 7, ["4bf92f3577b34da6"], blamed=True)},
    )

"""examples/chat: a step after the stream also takes the ensemble's own input."""

import subprocess
import sys

from harness import TIMEOUT, sse_events, strings

from .support import CHAT_EXAMPLE

QUESTION = "What is the capital of France?"


def test_it_streams_the_same_answer_over_grpc_and_sse(server, stream):
    stream.send("chat", {"question": strings([QUESTION.encode()])}, empty_final=True)
    pieces = [m.outputs["text"][0].decode() for m in stream.read_to_final() if m.outputs]
    path = "/v2/models/chat/generate_stream"
    with server.http.stream("POST", path, json={"question": QUESTION}) as response:
        events = [event["text"] for event in sse_events(response.iter_lines())]

    assert len(pieces) > 1 and len(events) > 1
    assert "".join(pieces) == "".join(events)
    assert "**capital** of **France** is Paris" in "".join(pieces)
    spans = server.trace(response.headers["x-span-id"])["spans"]
    assert {"prompt", "llm", "prefill", "decode", "highlight"} <= {span["name"] for span in spans}
    assert server.trace(response.headers["x-span-id"])["findings"] == []


def test_its_client_prints_the_answer(server):
    command = [
        sys.executable,
        CHAT_EXAMPLE / "client.py",
        QUESTION,
        "--url",
        server.address["grpc"],
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)

    assert (done.returncode, done.stderr) == (0, "")
    assert "Paris" in done.stdout

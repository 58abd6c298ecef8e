"""Streams as `streamer` does, but all requests share one event loop, or one sender thread."""

import asyncio
import json
import queue
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

SETTINGS = json.loads(Path(__file__).with_name("settings.json").read_text())


def note(topic: str, value: int) -> None:
    with Path(SETTINGS["notes"], topic).open("a") as file:
        file.write(f"{value}\n")


def steps(request: Any) -> Iterator[bool]:
    """Each step sends one response."""
    text = pb_utils.get_input_tensor_by_name(request, "IN").as_numpy()[0]
    count, padding = map(int, text.split()[:2])
    sender = request.get_response_sender()
    for index in range(count):
        if sender.is_cancelled():
            break
        message = np.array([b"%d:" % index + b"x" * padding], dtype=object)
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("OUT", message)]))
        note(f"sent{count}", index)
        yield True
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


class OnOneLoop:
    async def execute(self, requests: list[Any]) -> None:
        for request in requests:
            for _ in steps(request):
                await asyncio.sleep(0.001)


class OnOneThread:
    def initialize(self, args: dict[str, str]) -> None:
        self.turns: queue.Queue[Iterator[bool]] = queue.Queue()
        threading.Thread(target=self.take_turns, daemon=True).start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self.turns.put(steps(request))

    def take_turns(self) -> None:
        while stream := self.turns.get():
            if next(stream, False):
                self.turns.put(stream)


TritonPythonModel = OnOneLoop if SETTINGS["sharing"] == "loop" else OnOneThread

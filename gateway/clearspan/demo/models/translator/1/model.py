"""Streams a text in Spanish, a word at a time, from a background task.

Faulty on purpose: a word outside the glossary kills the task, which nothing awaits.
"""

import asyncio

import numpy as np
import triton_python_backend_utils as pb_utils

GLOSSARY = {"hello": "hola", "dear": "querido", "world": "mundo", "friend": "amigo"}


class TritonPythonModel:
    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[None]] = set()

    async def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        for request in requests:
            task = asyncio.create_task(self.translate(request))
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)

    async def translate(self, request: pb_utils.InferenceRequest) -> None:
        text = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()[0].decode()
        sender = request.get_response_sender()
        for word in text.lower().split():
            spanish = np.array([GLOSSARY[word]], object)
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("WORD", spanish)]))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

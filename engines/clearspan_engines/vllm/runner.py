"""Serves the tensors of Triton's vLLM backend."""

import asyncio
import itertools
from contextlib import aclosing
from typing import Any

import msgspec

from ..sdk import NamedArray, Responder, WorkerCall
from .choices import Choices, tensor
from .explain import GENERATION_FAILED
from .library import SAMPLING_TYPES, STRUCTURE_TYPES, Vllm
from .media import decode_image, read_messages
from .request import Inputs, Unacceptable, find_adapter, typed, wait_for_reader
from .timeline import Timeline

# These say how vLLM hands its output over, which is for us to choose.
_RESERVED_PARAMETERS = ("output_kind", "skip_clone", "output_text_buffer_length", "flat_logprobs")
_PARAMETER_TYPES = {
    name: kind
    for name, kind in SAMPLING_TYPES.items()
    if not name.startswith("_") and name not in _RESERVED_PARAMETERS
} | {"structured_outputs": dict[str, Any] | None, "lora_name": str | None}


class VllmRunner:
    """Turns a call into a generation or an embedding, and streams what vLLM produces."""

    def __init__(self, vllm: Vllm, responder: Responder) -> None:
        self._responder = responder
        self._vllm = vllm
        self._ids = map(str, itertools.count(1))

    async def run(self, call: WorkerCall, inputs: Inputs, timeline: Timeline) -> list[NamedArray]:
        """Send all responses but the last, which is returned so that the spans can go first."""
        timeline.operation = inputs.operation()
        if timeline.operation == "embeddings":
            return await self._embed(inputs)
        return await self._generate(call, inputs, timeline)

    async def _generate(
        self, call: WorkerCall, inputs: Inputs, timeline: Timeline
    ) -> list[NamedArray]:
        self._require("generate", "send `embedding_request`, or POST /v1/embeddings")
        values = typed(inputs.sampling(), _PARAMETER_TYPES, "sampling parameter")
        if (structure := values.get("structured_outputs")) is not None:
            kind = "structured output parameter"
            values["structured_outputs"] = typed(structure, STRUCTURE_TYPES, kind)
        adapter = find_adapter(values.pop("lora_name", None), self._vllm.adapters)
        wanted, streams = inputs.wanted_outputs(), inputs.flag("stream")
        has_logprobs = values.get("logprobs") is not None or bool(values.get("logprob_token_ids"))
        if "cumulative_logprob" in wanted and not has_logprobs:
            values["logprobs"] = 0  # vLLM keeps the sum only if logprobs are requested.
        prefix = inputs.text() if inputs.echoes_prompt() else ""
        for _ in range(2):
            outputs = self._vllm.generate(
                await self._render(inputs), values, next(self._ids), adapter
            )
            choices = Choices(values.get("n", 1), prefix, wanted, has_logprobs)
            async with aclosing(outputs):
                if await self._follow(outputs, choices, call if streams else None):
                    return choices.take()
            if not timeline.begin_retry():
                break
        raise RuntimeError(GENERATION_FAILED)

    async def _follow(self, outputs: Any, choices: Choices, stream: WorkerCall | None) -> bool:
        """Gather the deltas, and send them if there is a `stream`. Return False if vLLM gave up."""
        async for output in outputs:
            if any(delta.finish_reason == "error" for delta in output.outputs):
                return False
            choices.add(output.outputs)
            choices.input_tokens = len(output.prompt_token_ids)
            if stream is not None and not output.finished:
                self._responder.send(stream, choices.take(), None, None, False, None)
                await wait_for_reader(stream)
        return True

    async def _embed(self, inputs: Inputs) -> list[NamedArray]:
        self._require("embed", 'serve an embedding model, or set `"runner": "pooling"`')
        texts, dimensions = inputs.embedding()
        prompts = await self._vllm.render_texts(texts)
        embed = self._vllm.embed
        tasks = [asyncio.ensure_future(embed(p, dimensions, next(self._ids))) for p in prompts]
        try:
            vectors = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        values: dict[str, list[Any]] = {
            "text_output": [msgspec.json.encode(vector) for vector in vectors],
            "num_input_tokens": [sum(len(prompt["prompt_token_ids"]) for prompt in prompts)],
            "num_output_tokens": [0] * len(vectors),
        }
        return [tensor(name, values[name]) for name in inputs.wanted_outputs() if name in values]

    async def _render(self, inputs: Inputs) -> Any:
        text = inputs.text()
        images = inputs.arrays["image"].ravel().tolist() if "image" in inputs.arrays else []
        if "messages" in inputs.arrays:
            if text or images:
                problem = "`messages` comes with a `text_input` or an `image`"
                raise Unacceptable(problem, "send an empty `text_input`", "messages")
            documents = inputs.document("messages", list[dict[str, Any]])
            return await self._vllm.render_chat(await asyncio.to_thread(read_messages, documents))
        decoded = [
            await asyncio.to_thread(decode_image, image, f"image[{index}]")
            for index, image in enumerate(images)
        ]
        return (await self._vllm.render_texts([text], decoded))[0]

    def _require(self, task: str, hint: str) -> None:
        if task not in self._vllm.tasks:
            raise Unacceptable(f"it does not support '{task}' requests", hint, "model")

"""Runs one call on vLLM's AsyncLLM. Importing this module imports vLLM."""

import asyncio
import dataclasses
import itertools
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from time import monotonic_ns
from typing import Any

import msgspec
from vllm import PoolingParams, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.renderers import ChatParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from ..sdk import NamedArray, Responder, WorkerCall, name_list, near_match
from .choices import Choices, tensor
from .media import decode_image, read_messages
from .request import Inputs, Text, Unacceptable, typed
from .timeline import Timeline

_PAUSE_SECS = 0.02
# These say how vLLM hands its output over, which is for us to choose.
_RESERVED_PARAMETERS = ("output_kind", "skip_clone", "output_text_buffer_length", "flat_logprobs")
_SAMPLING_TYPES = {
    field.name: field.type
    for field in msgspec.structs.fields(SamplingParams)
    if not field.name.startswith("_") and field.name not in _RESERVED_PARAMETERS
} | {"structured_outputs": dict[str, Any] | None, "lora_name": str | None}
_STRUCTURE_TYPES = {
    field.name: field.type for field in dataclasses.fields(StructuredOutputsParams) if field.init
}
_TRACED_PARAMETERS = ("max_tokens", "temperature", "top_p", "top_k", "seed")


async def start_runner(
    arguments: Any, responder: Responder, on_step: Callable[[Any, Any], None]
) -> tuple[Any, "VllmRunner"]:
    """Return vLLM's engine and a runner for it. This blocks until the model is loaded."""

    class StepLogger(StatLoggerBase):  # type: ignore[misc]
        def __init__(self, *_: Any, **__: Any) -> None:
            pass

        def log_engine_initialized(self) -> None:
            pass

        def record(self, scheduler_stats: Any, iteration_stats: Any, **_: Any) -> None:
            on_step(scheduler_stats, iteration_stats)

    # The context chooses the default batch sizes: those of a server, as under Triton.
    llm = AsyncLLM.from_engine_args(
        arguments, usage_context=UsageContext.OPENAI_API_SERVER, stat_loggers=[StepLogger]
    )
    return llm, VllmRunner(llm, await llm.get_supported_tasks(), responder)


class VllmRunner:
    """Turns a call into a generation or an embedding, and streams what vLLM produces."""

    def __init__(self, llm: Any, tasks: tuple[str, ...], responder: Responder) -> None:
        self._responder = responder
        self._llm = llm
        self._tasks = tasks
        self._adapters: dict[str, Any] = {}
        # An abort hits every request of its id, so a client's id will not do.
        self._ids = map(str, itertools.count(1))

    async def add_adapter(self, name: str, folder: str) -> None:
        """Load a LoRA adapter now, since one that fails during a generation kills the engine."""
        adapters = self._adapters
        adapters[name] = LoRARequest(name, len(adapters) + 1, folder)
        await self._llm.add_lora(adapters[name])

    async def run(self, call: WorkerCall, inputs: Inputs, timeline: Timeline) -> list[NamedArray]:
        """Send all responses but the last, which is returned so that the spans can go first."""
        if inputs.operation() == "embeddings":
            return await self._embed(inputs, timeline)
        return await self._generate(call, inputs, timeline)

    async def _generate(
        self, call: WorkerCall, inputs: Inputs, timeline: Timeline
    ) -> list[NamedArray]:
        self._require("generate", "send `embedding_request`, or POST /v1/embeddings")
        values = typed(inputs.sampling(), _SAMPLING_TYPES, "sampling parameter")
        adapter = self._adapter(values.pop("lora_name", None))
        wanted, streams = inputs.wanted_outputs(), inputs.flag("stream")
        has_logprobs = values.get("logprobs") is not None or bool(values.get("logprob_token_ids"))
        if "cumulative_logprob" in wanted and not has_logprobs:
            values["logprobs"] = 0  # vLLM keeps the sum only if logprobs are requested.
        parameters = _sampling_parameters(values)
        prefix = inputs.text() if inputs.echoes_prompt() else ""
        choices = Choices(parameters.n, prefix, wanted, has_logprobs)
        facts = timeline.attributes
        facts |= {f"gen_ai.request.{key}": getattr(parameters, key) for key in _TRACED_PARAMETERS}
        facts["gen_ai.request.choice.count"] = parameters.n
        facts["clearspan.llm.lora"] = adapter and adapter.lora_name

        unfinished = "error"
        try:
            # vLLM counts an image as sent to its engine once it is rendered, even if that request
            # is then refused or cancelled. The next one to show the image fails, and clears it.
            for _ in range(2):
                prompt = await self._render(inputs)
                choices.input_tokens = len(prompt.get("prompt_token_ids", ()))
                timeline.submitted_ns = monotonic_ns()
                async with self._submit(prompt, parameters, adapter) as outputs:
                    if await self._follow(outputs, choices, timeline, call if streams else None):
                        return choices.take()
                if choices.output_tokens or "mm_hashes" not in prompt:
                    break
            raise RuntimeError("vLLM ended the generation with the finish reason `error`")
        except asyncio.CancelledError:
            unfinished = "abort"
            raise
        finally:
            if timeline.submitted_ns:
                facts["gen_ai.usage.input_tokens"] = choices.input_tokens
                facts["gen_ai.usage.output_tokens"] = choices.output_tokens
                facts["gen_ai.response.finish_reasons"] = choices.finish_reasons(unfinished)

    async def _follow(
        self, outputs: Any, choices: Choices, timeline: Timeline, stream: WorkerCall | None
    ) -> bool:
        """Gather the deltas, and send them if there is a `stream`. Return False if vLLM gave up."""
        async for output in outputs:
            if any(delta.finish_reason == "error" for delta in output.outputs):
                return False
            choices.add(output.outputs)
            if id(output.metrics) not in timeline.stats:
                timeline.stats[id(output.metrics)] = output.metrics
                choices.input_tokens = len(output.prompt_token_ids)
                timeline.attributes["gen_ai.usage.cache_read.input_tokens"] = (
                    output.num_cached_tokens
                )
            if stream is not None and not output.finished:
                self._responder.send(stream, choices.take(), None, None, False, None)
                while stream.paused:  # Meanwhile vLLM merges the deltas, so nothing piles up.
                    await asyncio.sleep(_PAUSE_SECS)
        return True

    @asynccontextmanager
    async def _submit(self, prompt: Any, parameters: Any, adapter: Any) -> AsyncIterator[Any]:
        id = next(self._ids)
        generation = self._llm.generate(prompt, parameters, id, lora_request=adapter)
        try:
            async with aclosing(generation):  # Closing it aborts an unfinished generation.
                yield generation
        except asyncio.CancelledError:
            await self._llm.abort(id)  # vLLM misses a cancellation that comes while it submits.
            raise

    async def _embed(self, inputs: Inputs, timeline: Timeline) -> list[NamedArray]:
        self._require("embed", 'serve an embedding model, or set `"runner": "pooling"`')
        texts, dimensions = inputs.embedding()
        prompts = await self._llm.renderer.render_cmpl_async([_prompt(text) for text in texts])
        input_tokens = sum(len(prompt["prompt_token_ids"]) for prompt in prompts)
        timeline.attributes["gen_ai.usage.input_tokens"] = input_tokens
        timeline.submitted_ns = monotonic_ns()
        tasks = [asyncio.ensure_future(self._pool(prompt, dimensions)) for prompt in prompts]
        try:
            vectors = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        values: dict[str, list[Any]] = {
            "text_output": vectors,
            "num_input_tokens": [input_tokens],
            "num_output_tokens": [0] * len(vectors),
        }
        return [tensor(name, values[name]) for name in inputs.wanted_outputs() if name in values]

    async def _pool(self, prompt: Any, dimensions: int | None) -> bytes:
        parameters = PoolingParams(task="embed", dimensions=dimensions)
        outputs = [output async for output in self._llm.encode(prompt, parameters, next(self._ids))]
        return msgspec.json.encode(outputs[-1].outputs.data.tolist())

    async def _render(self, inputs: Inputs) -> Any:
        renderer, text = self._llm.renderer, inputs.text()
        images = inputs.arrays["image"].ravel().tolist() if "image" in inputs.arrays else []
        if "messages" in inputs.arrays:
            if text or images:
                problem = "`messages` comes with a `text_input` or an `image`"
                raise Unacceptable(problem, "send an empty `text_input`", "messages")
            documents = inputs.document("messages", list[dict[str, Any]])
            messages = await asyncio.to_thread(read_messages, documents)
            chat = ChatParams(chat_template_kwargs={"add_generation_prompt": True})
            return (await renderer.render_chat_async([messages], chat))[1][0]
        prompt = _prompt(text)
        if images:
            decoded = [
                await asyncio.to_thread(decode_image, image, f"image[{index}]")
                for index, image in enumerate(images)
            ]
            prompt["multi_modal_data"] = {"image": decoded}
        return (await renderer.render_cmpl_async([prompt]))[0]

    def _require(self, task: str, hint: str) -> None:
        if task not in self._tasks:
            raise Unacceptable(f"it does not support '{task}' requests", hint, "model")

    def _adapter(self, name: str | None) -> Any:
        if name is None:
            return None
        if not self._adapters:
            hint = 'set `"enable_lora": true` in model.json, and list adapters in multi_lora.json'
            raise Unacceptable("LoRA feature is not enabled", hint, "lora_name")
        if name not in self._adapters:
            meant = near_match(name, self._adapters)
            raise Unacceptable(
                f"LoRA `{name[:200]}` is not supported; it has {name_list(self._adapters)}",
                f"did you mean `{meant}`?" if meant else "add it to multi_lora.json",
                "lora_name",
            )
        return self._adapters[name]


def _prompt(text: Text) -> dict[str, Any]:
    return {"prompt": text} if isinstance(text, str) else {"prompt_token_ids": text}


def _sampling_parameters(values: dict[str, Any]) -> Any:
    if (structure := values.get("structured_outputs")) is not None:
        structure = typed(structure, _STRUCTURE_TYPES, "structured output parameter")
        values["structured_outputs"] = StructuredOutputsParams(**structure)
    # Deltas are used even for one response, since they carry times and counts that an abort loses.
    return SamplingParams(**values, output_kind=RequestOutputKind.DELTA)

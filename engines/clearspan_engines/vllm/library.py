"""Every call into vLLM, so that a new version of it means reading one file.

Importing this module imports vLLM. `.ci/check_vllm_versions.py` checks it against the source of
the official releases.
"""

import dataclasses
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

import msgspec
from vllm import AsyncEngineArgs, PoolingParams, SamplingParams
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest
from vllm.reasoning import ReasoningParserManager
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.tool_parsers import ToolParserManager
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from .request import Text, Unacceptable
from .timeline import Submission, current_timeline

try:
    from vllm.entrypoints.common.cli_args import (
        FrontendArgs,
        propagate_flash_late_interaction,
        validate_parsed_serve_args,
    )
except ImportError:  # Older releases, such as 0.32, keep these in another package.
    from vllm.entrypoints.launchers.cli_args import (
        FrontendArgs,
        propagate_flash_late_interaction,
        validate_parsed_serve_args,
    )

ENGINE_TYPES = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)}
SERVING_TYPES = {field.name: field.type for field in dataclasses.fields(FrontendArgs)}
SAMPLING_TYPES = {field.name: field.type for field in msgspec.structs.fields(SamplingParams)}
STRUCTURE_TYPES = {f.name: f.type for f in dataclasses.fields(StructuredOutputsParams) if f.init}
# vLLM ignores any other option on these routes.
KNOWN_OPTIONS = {
    "/v1/chat/completions": frozenset(ChatCompletionRequest.model_fields),
    "/v1/completions": frozenset(CompletionRequest.model_fields),
    "/v1/responses": frozenset(ResponsesRequest.model_fields),
}


def serve_parser() -> ArgumentParser:
    """Make the parser of `vllm serve`'s command line."""
    parser: ArgumentParser = make_arg_parser(FlexibleArgumentParser(add_help=False))
    return parser


def tool_parser_names() -> list[str]:
    return list(ToolParserManager.list_registered())


def import_parser_plugins(tool_plugin: str | None, reasoning_plugin: str | None) -> None:
    if tool_plugin:
        ToolParserManager.import_tool_parser(tool_plugin)
    if reasoning_plugin:
        ReasoningParserManager.import_reasoning_parser(reasoning_plugin)


class _ObservedLlm(AsyncLLM):  # type: ignore[misc]
    """Shows the running call's timeline what the engine is given, and what comes of it."""

    async def add_request(
        self, request_id: str, prompt: Any, params: Any, *args: Any, **options: Any
    ) -> Any:
        # A reply that is not streamed has no output before its end, and an aborted one has none at
        # all. So the times are read from the states that vLLM updates at each step.
        processor, timeline = self.output_processor, current_timeline.get()
        earlier = set(processor.external_req_ids.get(request_id, ()))
        submission = Submission.of(prompt, params, options.get("lora_request"))
        try:
            return await super().add_request(request_id, prompt, params, *args, **options)
        finally:
            ids = (id for id in processor.external_req_ids.get(request_id, ()) if id not in earlier)
            submission.sequences = [processor.request_states[id] for id in ids]
            if submission.sequences:
                timeline.add(submission)

    async def generate(self, *args: Any, **options: Any) -> AsyncIterator[Any]:
        timeline = current_timeline.get()
        try:
            async with aclosing(super().generate(*args, **options)) as outputs:
                async for output in outputs:
                    timeline.observe(output)
                    yield output
        except Exception as error:
            timeline.failure = error  # In a stream, the serving layer keeps only its text.
            raise


class Vllm:
    """A loaded model: vLLM's engine, and the ASGI application that `vllm serve` would run."""

    def __init__(self, llm: Any, app: Any, tasks: tuple[str, ...]) -> None:
        self._llm = llm
        self.app = app
        self.tasks = tasks
        self.routes = frozenset(getattr(route, "path", "") for route in app.routes)
        self.name: str = app.state.openai_serving_models.model_name()
        self.adapters: dict[str, Any] = app.state.openai_serving_models.lora_requests
        self.max_model_len: int = llm.model_config.max_model_len
        self.media_hosts: list[str] = llm.model_config.allowed_media_domains
        self.reads_media_files = bool(llm.model_config.allowed_local_media_path)
        self.slots: int = llm.vllm_config.scheduler_config.max_num_seqs
        self.block_size: int = llm.vllm_config.cache_config.block_size

    @classmethod
    async def start(cls, arguments: dict[str, Any], on_step: Callable[..., None]) -> "Vllm":
        """Load a model with `vllm serve`'s arguments. This blocks the loop until it has loaded."""

        class StepLogger(StatLoggerBase):  # type: ignore[misc]
            def __init__(self, *_: Any, **__: Any) -> None:
                pass

            def log_engine_initialized(self) -> None:
                pass

            def record(self, scheduler_stats: Any, iteration_stats: Any, **more: Any) -> None:
                on_step(scheduler_stats, iteration_stats, more.get("engine_idx", 0))

        engine = AsyncEngineArgs(**{k: v for k, v in arguments.items() if k in ENGINE_TYPES})
        serving = FrontendArgs(**{k: v for k, v in arguments.items() if k in SERVING_TYPES})
        validate_parsed_serve_args(Namespace(**vars(serving) | vars(engine)))
        propagate_flash_late_interaction(serving, engine)
        # The context chooses the default batch sizes: those of a server, as under Triton.
        llm = _ObservedLlm.from_engine_args(
            engine, usage_context=UsageContext.OPENAI_API_SERVER, stat_loggers=[StepLogger]
        )
        await llm.reset_mm_cache()  # It still holds the made-up media of the memory profile.
        tasks = await llm.get_supported_tasks()
        args = Namespace(**vars(serving) | vars(engine))
        args.structured_outputs_config = llm.vllm_config.structured_outputs_config
        app = build_app(args, tasks, llm.model_config)
        # The gateway checks keys and counts requests. Exceptions must reach us to be explained.
        app.user_middleware.clear()
        app.exception_handlers.clear()
        app.middleware_stack = app.build_middleware_stack()
        await init_app_state(llm, app.state, args, tasks)
        # vLLM's own server does this too, or each full garbage collection would pause every stream.
        freeze_gc_heap()
        return cls(llm, app, tasks)

    async def add_adapter(self, name: str, folder: str) -> None:
        """Load a LoRA adapter now, since one that fails during a generation kills the engine."""
        request = LoadLoRAAdapterRequest(lora_name=name, lora_path=folder)
        result = await self.app.state.openai_serving_models.load_lora_adapter(request)
        if not isinstance(result, str):
            raise ValueError(result.error.message)

    @property
    def has_died(self) -> bool:
        return bool(self._llm.errored)

    async def ping(self) -> None:
        """Return once the engine's process has answered a question."""
        await self._llm.is_sleeping()

    def shut_down(self, timeout_secs: float) -> None:
        self._llm.shutdown(timeout_secs)

    async def abort(self, sequences: list[Any]) -> None:
        """Stop those of the sequences that are still running."""
        running = self._llm.output_processor.request_states
        if ids := [each.request_id for each in sequences if each.request_id in running]:
            await self._llm.abort(ids, internal=True)

    def token_ids(self, text: str) -> list[int]:
        return list(self._llm.renderer.get_tokenizer().encode(text))

    async def render_texts(self, texts: list[Text], images: list[Any] | None = None) -> list[Any]:
        media = {"multi_modal_data": {"image": images}} if images else {}
        prompts = [{"prompt" if isinstance(t, str) else "prompt_token_ids": t} for t in texts]
        return list(await self._llm.renderer.render_cmpl_async([p | media for p in prompts]))

    async def render_chat(self, messages: list[dict[str, Any]]) -> Any:
        """Render a chat as the serving layer does.

        The bare renderer would add a second BOS token for a multimodal model such as Gemma 3.
        """
        request = ChatCompletionRequest(messages=[]).model_copy(update={"messages": messages})
        rendered = await self.app.state.online_renderer.render_chat(request)
        if not isinstance(rendered, tuple):
            raise Unacceptable(rendered.error.message, "change the messages", "messages")
        return rendered[1][0]

    def generate(self, prompt: Any, values: dict[str, Any], id: str, adapter: Any) -> Any:
        """Return the generator of a prompt's deltas. `values` are fields of SamplingParams."""
        if (structure := values.get("structured_outputs")) is not None:
            values = values | {"structured_outputs": StructuredOutputsParams(**structure)}
        parameters = SamplingParams(**values, output_kind=RequestOutputKind.DELTA)
        return self._llm.generate(prompt, parameters, id, lora_request=adapter)

    async def embed(self, prompt: Any, dimensions: int | None, id: str) -> list[float]:
        parameters = PoolingParams(task="embed", dimensions=dimensions)
        outputs = [output async for output in self._llm.encode(prompt, parameters, id)]
        return list(outputs[-1].outputs.data.tolist())

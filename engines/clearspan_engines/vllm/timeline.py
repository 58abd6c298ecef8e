"""Follows one call through the engine, and reports its wait, its tokens and its spans.

vLLM's own tracing is not used, since it leaves out aborted requests.
"""

import os
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import Any

from ..sdk import Event, Responder, WorkerCall, span_event
from ..sdk.llm import TokenUsage
from .prefixes import RecentPrefixes

# vLLM's serving layer starts tasks of its own for a request, and they inherit this.
current_timeline: ContextVar["Timeline"] = ContextVar("current_timeline")

_GENERATING = ("chat", "text_completion", "transcription", "translation")
_TOKENIZING = ("tokenize", "detokenize")
_TRACED_PARAMETERS = ("max_tokens", "temperature", "top_p", "top_k", "seed")


@dataclass
class Submission:
    """One prompt that was given to the engine.

    `sequences` are vLLM's RequestState objects, one for each choice. It updates their `stats` in
    place, from the first token on, with monotonic times in seconds.
    """

    at_ns: int
    parameters: Any
    adapter: str | None
    has_media: bool
    # Only prompts of one scope share the prefix cache. None means that this one cannot be compared.
    cache_scope: Hashable
    sequences: list[Any] = field(default_factory=list)
    repeated_tokens: int = 0

    @classmethod
    def of(cls, prompt: Any, parameters: Any, adapter: Any) -> "Submission":
        fields = prompt if isinstance(prompt, dict) else {}
        name = adapter and adapter.lora_name
        # Equal tokens may stand for different images, and a prompt's logprobs bypass the cache.
        reads_cache = fields.get("type") == "token" and not parameters.skip_reading_prefix_cache
        scope = (name, fields.get("cache_salt")) if reads_cache else None
        return cls(monotonic_ns(), parameters, name, fields.get("type") != "token", scope)


class Timeline:
    """The times and token counts of one call."""

    def __init__(
        self, call: WorkerCall, responder: Responder, prefixes: RecentPrefixes, slots: int
    ) -> None:
        self._call, self._responder, self._prefixes, self._slots = call, responder, prefixes, slots
        self._begun_ns = monotonic_ns()
        self._enqueued_ns = 0
        self._is_waiting = False
        self._submissions: list[Submission] = []
        self._finish_reasons: dict[tuple[str, int], str] = {}
        self.operation = "text_completion"
        self.has_output = False
        self.failure: Exception | None = None

    @property
    def sequences(self) -> list[Any]:
        return [sequence for each in self._submissions for sequence in each.sequences]

    def add(self, submission: Submission) -> None:
        """Note that the engine has taken a prompt into its queue."""
        if submission.cache_scope is not None and self.operation in _GENERATING:
            tokens = submission.sequences[0].prompt_token_ids
            submission.repeated_tokens = self._prefixes.longest_repeat(
                tokens, submission.cache_scope
            )
        self._submissions.append(submission)
        if not self._enqueued_ns:
            self._enqueued_ns, self._is_waiting = submission.at_ns, True
            self._responder.mark_enqueued(self._call, submission.at_ns)
            self._responder.count_tokens(self._call, self._usage())

    def observe(self, output: Any) -> None:
        """Take one of the engine's RequestOutputs."""
        if not self.has_output:
            self.has_output = any(choice.token_ids for choice in output.outputs)
            self.check_scheduled()
        for choice in output.outputs:
            if choice.finish_reason:
                self._finish_reasons[output.request_id, choice.index] = choice.finish_reason

    def check_scheduled(self) -> None:
        """Report the end of the call's wait, which vLLM tells only with the first token."""
        if self._is_waiting and any(each.stats.scheduled_ts for each in self.sequences):
            self._is_waiting = False
            usage = self._usage()
            self._responder.mark_dequeued(self._call, usage.scheduled_ns)
            self._responder.count_tokens(self._call, usage)
            first = self._submissions[0]
            if first.cache_scope is not None and self.operation in _GENERATING:
                self._prefixes.remember(first.sequences[0].prompt_token_ids, first.cache_scope)

    def begin_retry(self) -> bool:
        """Forget an attempt that failed on vLLM's media cache, and say whether there was one.

        vLLM counts an image as sent to its engine once it is rendered, even if that request is then
        refused or cancelled. The next request to show the image fails, and clears the entry.
        """
        failed = "error" in self._finish_reasons.values() and not self.has_output
        if not (failed and any(each.has_media for each in self._submissions)):
            return False
        self._submissions.clear()
        self._finish_reasons.clear()
        return True

    def finish(self, model: str, error: str) -> Iterator[Event]:
        """Report the last token counts, and return the spans. `error` is a finding's code."""
        self.check_scheduled()
        usage = self._usage()
        if self._submissions:
            self._responder.count_tokens(self._call, usage)
        return self._spans(usage, self._attributes(model, usage, error), error)

    def _usage(self) -> TokenUsage:
        stats = [sequence.stats for sequence in self.sequences]
        prompts = [each.sequences[0] for each in self._submissions]
        usage = TokenUsage(
            input_tokens=sum(prompt.prompt_len for prompt in prompts),
            output_tokens=sum(each.num_generation_tokens for each in stats),
            sequences=len(stats),
            cached_tokens=sum(prompt.num_cached_tokens for prompt in prompts),
            repeated_tokens=sum(each.repeated_tokens for each in self._submissions),
            preemptions=sum(each.num_preemptions for each in stats),
            slots=self._slots,
        )
        if started := [each for each in stats if each.scheduled_ts]:
            last_secs = max(each.last_token_ts for each in started)
            first_secs = min(each.first_token_ts for each in started)
            times_secs = (
                min(each.scheduled_ts for each in started),
                first_secs if usage.output_tokens else last_secs,
                last_secs,
            )
            # An engine on another machine has another clock, so its times are held within bounds.
            now_ns = monotonic_ns()
            usage.scheduled_ns, usage.first_token_ns, usage.last_token_ns = (
                min(now_ns, max(self._enqueued_ns, int(secs * 1e9))) for secs in times_secs
            )
        return usage

    def _attributes(self, model: str, usage: TokenUsage, error: str) -> dict[str, Any]:
        attributes: dict[str, Any] = {
            "gen_ai.operation.name": self.operation,
            "gen_ai.provider.name": "vllm",
            "gen_ai.request.model": model,
        }
        if not self._submissions:
            return attributes
        attributes["gen_ai.usage.input_tokens"] = usage.input_tokens
        if self.operation not in _GENERATING:
            return attributes
        first = self._submissions[0]
        for key in _TRACED_PARAMETERS:
            attributes[f"gen_ai.request.{key}"] = getattr(first.parameters, key)
        reasons = [reason for _, reason in sorted(self._finish_reasons.items())]
        unfinished = "abort" if self._call.cancelled or not error else "error"
        reasons += [unfinished] * (usage.sequences - len(reasons))
        attributes |= {
            "gen_ai.request.choice.count": len(first.sequences),
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.response.finish_reasons": reasons,
            "clearspan.llm.lora": first.adapter,
        }
        if usage.first_token_ns:
            attributes |= {
                "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
                "gen_ai.latency.time_to_first_token": (usage.first_token_ns - self._begun_ns) / 1e9,
                "clearspan.llm.preemptions": usage.preemptions,
            }
        return attributes

    def _spans(self, usage: TokenUsage, attributes: dict[str, Any], error: str) -> Iterator[Event]:
        """Yield the call's span, then one for each phase that it reached. The last gets `error`."""
        end_ns, id = monotonic_ns(), os.urandom(8).hex()
        if self.operation in _TOKENIZING:
            yield span_event(self.operation, self._begun_ns, end_ns, attributes, error=error)
            return
        phases = {"tokenize": self._begun_ns, "queue": self._enqueued_ns}
        if generates := self.operation in _GENERATING:
            phases |= {"prefill": usage.scheduled_ns, "decode": usage.first_token_ns}
        else:
            phases["pool"] = usage.scheduled_ns
        name = "generate" if generates else "embed"
        yield span_event(name, self._begun_ns, end_ns, attributes, error=error, id=id)
        starts = {phase: start_ns for phase, start_ns in phases.items() if start_ns}
        # A wait for a slow reader is not decoding.
        bounds = [*starts.values(), end_ns if error else usage.last_token_ns or end_ns]
        for index, phase in enumerate(starts):
            own_error = error if index == len(starts) - 1 else ""
            yield span_event(phase, bounds[index], bounds[index + 1], error=own_error, parent=id)

"""Findings for what goes wrong in vLLM: a request, a load, or the engine itself."""

import re
import signal
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from ..sdk import Finding, Reporter, clip, root_cause, summarize
from ..sdk.codes import (
    EXECUTE_RAISED,
    LOAD_FAILED,
    OPTION_UNSUPPORTED,
    PROMPT_REFUSED,
    QUEUE_FULL,
    STALL,
    WORKER_CRASHED,
)
from .request import ServingError, Unacceptable, UnsupportedOption

GENERATION_FAILED = "vLLM ended the generation with the finish reason `error`"

_MAX_OUTPUT_CHARS = 12_000
# This matches the last line of a traceback, after any prefixes that vLLM adds.
_EXCEPTION = re.compile(r"(?:^|[\])] )(?:\w+\.)*(\w*(?:Error|Exception): .+)$", re.MULTILINE)
_POINTS_ELSEWHERE = re.compile(r"root cause|stack trace", re.IGNORECASE)
# vLLM's own server answers these with a 400, because a request's values cause them.
_CLIENTS_FAULTS = {"VLLMClientError", "ValueError", "OverflowError", "TemplateError"}
# Transformers quotes the whole chat after these words, and findings must not hold a prompt.
_QUOTED_CHAT = "Final message to continue:"
_REMEDIES = {
    # A GPU's shared memory is on the chip, so this must come before the container's.
    r"out of resource: shared memory": "a kernel needs more on-chip memory than this GPU has; try "
    "another attention backend, `dtype` or quantization, or a newer GPU",
    r"shared memory|/dev/shm": "give the container more shared memory, with `--shm-size`",
    r"trust_remote_code": 'if you trust its code, set `"trust_remote_code": true` in model.json',
    r"memory|kv cache": "in model.json, lower `max_model_len` or `max_num_seqs`, or change "
    "`gpu_memory_utilization` or `kv_cache_memory_bytes`",
    r"dtype|bfloat16": 'set `dtype` in model.json to one that the device has, such as "float16"',
    r"infer device type": "this build of vLLM needs a GPU, and sees none: try `nvidia-smi`",
    r"repository|hugging ?face|repo id|snapshot folder": "check `model` in model.json, which must "
    "be a folder here or a name on the hub; a gated one needs HF_TOKEN",
}


def printed_cause(output: str) -> str:
    """Return the last exception in the output that says more than "see the root cause above"."""
    causes = [text for text in _EXCEPTION.findall(output) if not _POINTS_ELSEWHERE.search(text)]
    return clip(causes[-1].strip(), 1500) if causes else ""


def failed_load(reporter: Reporter, error: Exception, output: str, where: str) -> Finding:
    """Explain a failed load. `output` is what vLLM's child processes printed."""
    cause = summarize(error)
    if _POINTS_ELSEWHERE.search(cause):
        cause = printed_cause(output) or cause
    cause = " ".join(cause.split())
    message = f"model `{reporter.model}` failed to load: vLLM raised {cause}"
    hint = reporter.hint_for(error) or _remedy(cause, "check model.json")
    finding = reporter.finding(LOAD_FAILED, message, hint, where=where)
    finding = reporter.places.blame(finding, error)
    return replace(finding, traceback=f"{output[-_MAX_OUTPUT_CHARS:]}\n{finding.traceback}".strip())


def dead_engine(reporter: Reporter, exit_codes: Iterable[int | None], output: str) -> Finding:
    number = next((-code for code in exit_codes if code and code < 0), 0)
    name = next((known.name for known in signal.Signals if known == number), "")
    hint = "the trace has its last output"
    # SIGTERM may be only the clean-up after an exception.
    if name in ("", "SIGTERM") and (cause := printed_cause(output)):
        how, name, hint = f"died of {cause}", "", _remedy(cause, hint)
    else:
        how = f"was killed by {name}" if name else "died"
    if name == "SIGKILL":
        hint = "look for the kernel's out-of-memory killer (`dmesg`) or a container's memory limit"
    message = f"the vLLM engine of model `{reporter.model}` {how}"
    finding = reporter.finding(
        WORKER_CRASHED, message, hint, instance=reporter.load.instance, signal=name
    )
    return replace(finding, traceback=output[-_MAX_OUTPUT_CHARS:])


def stalled_engine(reporter: Reporter) -> Finding:
    return reporter.finding(
        STALL,
        f"the vLLM engine of model `{reporter.model}` has finished no step for "
        f"{reporter.limits.stall_secs:g} s",
        "if it is only slow, lower `max_num_batched_tokens` in model.json, or raise --stall-secs",
        instance=reporter.load.instance,
    )


def failed_request(reporter: Reporter, error: Exception) -> Finding:
    lead = f"model `{reporter.model}` cannot take the request:"
    # When a generation fails in a stream of /v1/responses, vLLM builds an error event that its own
    # types refuse. That is no fault of the request.
    if "ValidationError" in _kinds(error) and "ResponseCreatedEvent" in getattr(error, "title", ""):
        error = RuntimeError(GENERATION_FAILED)
    if _kinds(error) & {"RequestValidationError", "ValidationError"} and hasattr(error, "errors"):
        error = _invalid_field(error)
    if isinstance(error, Unacceptable):
        code = OPTION_UNSUPPORTED if isinstance(error, UnsupportedOption) else PROMPT_REFUSED
        return reporter.finding(code, f"{lead} {error}", error.hint, parameter=error.parameter)
    status = error.status if isinstance(error, ServingError) else 0
    if "GracefulHTTPError" in _kinds(error) or status in (429, 503):
        hint = "try again, or raise `max_num_queued_reqs` or `max_num_queued_tokens` in model.json"
        return reporter.finding(QUEUE_FULL, f"{lead} {error}", hint)
    cause = root_cause(error) if "EngineGenerateError" in _kinds(error) else error
    is_missing = isinstance(cause, NotImplementedError)
    if _kinds(cause) & _CLIENTS_FAULTS or is_missing or 400 <= status < 500 or status == 501:
        parameter = getattr(error, "parameter", None)
        problem = str(cause).partition(_QUOTED_CHAT)[0]
        return reporter.finding(
            PROMPT_REFUSED, f"{lead} {problem}", _refusal_hint(problem), parameter=parameter
        )
    lead = f"model `{reporter.model}` failed in vLLM with"
    return reporter.explain(EXECUTE_RAISED, error, lead, "the trace has the traceback")


def _kinds(error: BaseException) -> set[str]:
    """Name an error's classes, so that this module works even if vLLM failed to import."""
    return {kind.__name__ for kind in type(error).__mro__}


def _refusal_hint(message: str) -> str:
    if "--tool-call-parser" in message:
        return (
            'in model.json, set `"enable_auto_tool_choice": true`, and `tool_call_parser` to the '
            "parser that vLLM's docs give for the model"
        )
    if " --" in message:
        return "a flag of `vllm serve` is a key of the model's model.json, with _ for -"
    if not re.search(r"length|tokens|at most|limit", message, re.IGNORECASE):
        return "correct the request"
    return "change the request; the limits on length and images are in the model's model.json"


def _invalid_field(error: Any) -> Unacceptable:
    """Word a validation error of FastAPI or pydantic, whose own text would quote the request."""
    problems = error.errors()
    if not hasattr(error, "body"):  # vLLM validates the parts of a message only as it reads them.
        problem = f"a part or a tool call of a message is not valid: {problems[0]['msg']}"
        return Unacceptable(problem, "check its `type`, and the fields of that type", "messages")
    steps, found = _likeliest(problems, error.body)
    path = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps).lstrip(".")
    parameter = path or getattr(found.get("ctx", {}).get("error"), "parameter", None) or ""
    subject = f"`{path[:200]}`" if path else "the body"
    return Unacceptable(f"{subject} is not valid: {found['msg']}", "correct it", parameter)


def _likeliest(problems: list[dict[str, Any]], body: Any) -> tuple[list[str | int], dict[str, Any]]:
    """Choose among the errors of a union, which has some for each of its members.

    The best guess is the one that got furthest. Among equals it is that of a member that has all
    its fields and the right `role` or `type`, and then one about a value of the right JSON type.
    """
    misfits = {
        each["loc"][:-1]
        for each in problems
        if each["type"] == "missing"
        or (each["type"] == "literal_error" and each["loc"][-1] in ("role", "type"))
    }

    def rank(problem: dict[str, Any]) -> tuple[int, bool, bool]:
        location = problem["loc"]
        fits = not any(location[:length] in misfits for length in range(len(location)))
        return len(_locate(problem, body)), fits, not problem["type"].endswith("_type")

    found = max(problems, key=rank)
    return _locate(found, body), found


def _locate(problem: dict[str, Any], body: Any) -> list[str | int]:
    """Follow pydantic's location through the body, leaving out the names of types in it."""
    steps, location = [], problem["loc"][1:]
    for step in location:
        if (isinstance(body, list) and isinstance(step, int)) or (
            hasattr(body, "keys") and step in body
        ):
            steps.append(step)
            body = body[step]
    return [*steps, *location[-1:]] if problem["type"] == "missing" else steps


def _remedy(cause: str, otherwise: str) -> str:
    found = (hint for words, hint in _REMEDIES.items() if re.search(words, cause, re.IGNORECASE))
    return next(found, otherwise)

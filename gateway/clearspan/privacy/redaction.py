"""What --redact keeps of a finding or of a worker's event.

The recorder passes both through here before it keeps them, so the store, /debug, the log and the
exporter never see the values. The caller's error is made from the original finding.

Every rule lists what is kept, so a new code, context key or event is masked until it is listed.
A profile does not pass through here, because it holds only places in code and times.
"""

import re
from typing import Any

from clearspan_engines.findings.catalogue import configs, telemetry, tensors
from clearspan_engines.findings.finding import Code, Finding
from clearspan_engines.protocol.events import Event

from .masking import MASK, mask_exception, mask_output, mask_text

# These messages are made only of our own words, names, shapes and sizes.
_VALUE_FREE_CODES = {
    code.name
    for topic in (configs, telemetry, tensors)
    for code in vars(topic).values()
    if isinstance(code, Code)
} | {
    *("bls_deadlock", "cache_unavailable", "cpu_fallback", "flag_ignored", "input_mismatch"),
    *("memory_growth", "queue_full", "redis_unavailable", "remote_unavailable"),
    *("request_cancelled", "stall", "store_degraded"),
    *("arena_growth", "batch_delay_wasted", "batches_split_by_shape", "cpu_oversubscribed"),
    *("large_json_tensor", "shared_memory_overlap", "slow_first_request"),
}
# These context keys are kept, because they hold names or source lines and never a client's values.
# So are the keys that end in `_at`, such as `created_at`.
_NAMING_KEYS = {
    *("call_path", "caller", "cause", "consumer", "cuda_error", "decoupled_model", "endpoint"),
    *("exception", "extra", "failed_model", "input_shapes", "instance", "model", "near_match"),
    *("parameter", "remote_model", "remote_span_id", "remote_status", "requested", "setting"),
    *("example_span_id", "operation", "signal", "step", "tensor", "version", "where"),
}
# A message has our words first, and then a model's or a library's text. That text begins after the
# first of these phrases that is outside backticks.
_END_OF_OWN_WORDS = re.compile(
    r"`[^`]*`|(: | raised | died of | failed in [\w ]+? with | exited with status \d+ (?=\())"
)
_QUOTED = re.compile(r"""(`[^`]*`)|(?<!\w)b?(['"])(?:\\.|(?!\2).)*\2?""")
_VALUE_FREE_EVENTS = ("engine", "batch_split", "ragged_batch")
_FUTURE_KEYS = ("id", "kind", "state", "name", "where")
# Models cannot set `clearspan.` attributes. The others are those of the vLLM engine's spans.
_ENGINE_ATTRIBUTE = re.compile(
    r"clearspan\..*|gen_ai\.(operation\.name|provider\.name|request\.model|response\.finish_reasons)"
)


def redact_finding(finding: Finding) -> Finding:
    """Return a copy with the code, the place, the hint and our own words, but no values."""
    message, context = finding.message, finding.context
    if finding.code not in _VALUE_FREE_CODES or "exception" in context:
        message = _redact_message(finding)
        context = {key: _redact_evidence(key, value) for key, value in context.items()}
    return Finding(
        finding.code,
        finding.severity,
        finding.status,
        message,
        finding.hint,
        context,
        finding.source,
        mask_output(finding.traceback),
    )


def redact_event(event: Event) -> Event:
    """Return a copy of a worker's event with its names and times, but no values."""
    facts = event.attributes
    if event.name in _VALUE_FREE_EVENTS:
        return event
    if event.name == "log":
        kept = {"level": facts["level"], "source": facts["source"]}
        kept["text"] = mask_output(facts["text"])
    elif event.name == "span":
        attributes = facts["attributes"].items()
        kept = facts | {"attributes": {k: _redact_attribute(k, value) for k, value in attributes}}
    else:
        names = _FUTURE_KEYS if event.name == "future" else ()
        kept = {
            key: value if key in names else _mask_strings(value) for key, value in facts.items()
        }
    return Event(event.at_ns, event.name, kept, event.shared)


def _redact_message(finding: Finding) -> str:
    message, context = finding.message, finding.context
    # A remote server with --error-text=plain sends its model's text with no words of ours.
    if "remote_model" in context and not message.startswith("model `"):
        return f"model `{context.get('model')}` failed remotely: {mask_text(message)}"
    ends = (match.end() for match in _END_OF_OWN_WORDS.finditer(message) if match[1])
    end = next(ends, 0 if "exception" in context else len(message))
    own_words = _QUOTED.sub(lambda match: match[1] or MASK, message[:end])
    return own_words + mask_exception(message[end:], context.get("exception", ""))


def _redact_evidence(key: str, value: Any) -> Any:
    return value if key in _NAMING_KEYS or key.endswith("_at") else _mask_strings(value)


def _mask_strings(value: Any) -> Any:
    """Mask all but numbers. The numbers that we record are counts and sizes."""
    if isinstance(value, (list, tuple)):
        return [_mask_strings(item) for item in value]
    return value if value is None or isinstance(value, (int, float)) else mask_text(str(value))


def _redact_attribute(name: str, value: Any) -> Any:
    is_llm_figure = name.startswith("gen_ai.") and isinstance(value, (int, float))
    return value if is_llm_figure or _ENGINE_ATTRIBUTE.fullmatch(name) else MASK

"""Words for the stages of a critical path."""

from ..analysis import critical_path as stages
from ..tracing.schema import Document

_PHRASES = {
    stages.RECEIVE: "receiving the request",
    stages.BATCHING: "waiting for a batch of `{model}` to fill",
    stages.BUSY: "waiting for a free instance of `{model}`",
    stages.MODEL_QUEUE: "waiting in the queue inside `{model}`",
    stages.EXECUTE: "executing `{model}`",
    stages.TRANSFER: "moving tensors to and from `{model}`",
    stages.SLOW_READER: "waiting for the reader of `{model}`'s stream",
    stages.REPLY: "sending the reply",
    stages.GATEWAY: "work in the gateway",
    stages.REMOTE: "the call to the server that runs `{model}`",
    stages.CACHE: "looking in the response cache of `{model}`",
    stages.RESTART: "waiting while an instance of `{model}` restarted",
    stages.SEQUENCE_SLOT: "waiting for a sequence slot of `{model}`",
    stages.SEQUENCE_ORDER: "waiting for an earlier request of its sequence in `{model}`",
    stages.BACKPRESSURE: "backpressure, which held `{model}` back until responses were read",
    stages.RESPONSE_ORDER: "waiting for earlier requests to `{model}`, to answer in order",
    stages.COLD_START: "a cold start, waiting for `{model}` to load",
}
_ADVICE = {
    stages.RECEIVE: "look at the client's link, and send large tensors as binary data, not JSON",
    stages.BATCHING: "lower `max_queue_delay_microseconds` in the config of `{model}`",
    stages.MODEL_QUEUE: "let `{model}` run more calls at once, or add an instance or a replica",
    stages.TRANSFER: "if its tensors are small, the gateway or the machine was short of CPU",
    stages.SLOW_READER: "the model was ahead: look at the client, or at the step that reads it",
    stages.REPLY: "look at the client's link, and ask for large outputs as binary data",
    stages.GATEWAY: "the gateway was short of CPU: look at its load, or add a replica",
    stages.REMOTE: "the time went on that server or on the network, so look there",
    stages.CACHE: "look at the cache's server if it has one, and at the size of the inputs",
    stages.SEQUENCE_SLOT: (
        "end sequences promptly, or give `{model}` more slots: `max_batch_size`, or "
        "`max_candidate_sequences` under `oldest`"
    ),
    stages.SEQUENCE_ORDER: "a sequence runs one request at a time, so send the next when one ends",
    stages.BACKPRESSURE: "a client is not reading its responses: look at it, and not at the model",
    stages.RESPONSE_ORDER: "turn off `preserve_ordering` for `{model}` unless callers need it",
}


def stage_phrase(part: Document) -> str:
    return _PHRASES.get(part["stage"], "`{stage}` in `{model}`").format(**part)


def stage_advice(part: Document) -> str:
    return _ADVICE.get(part["stage"], "").format(**part)


def stage_label(stage: str) -> str:
    return stage.replace("_", " ") if stage in _PHRASES else stage

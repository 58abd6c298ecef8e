"""Faults in how a model answers: exceptions, futures, senders and calls to other models."""

from ..finding import Code

MODEL_ERROR = Code(
    "model_error",
    "error",
    "INTERNAL",
    "A model answered with an error of its own.",
    "The model's text and error code reach the client. The finding adds which model it was, and "
    "the line that made the error.",
)
EXECUTE_RAISED = Code(
    "execute_raised",
    "error",
    "INTERNAL",
    "`execute` raised an exception.",
    "Every request of the batch that was still open fails with it, and the model goes on serving. "
    "The traceback stays in the trace.",
)
FUTURE_FAILED = Code(
    "future_failed",
    "error",
    "INTERNAL",
    "A task, thread, pool job or callback died of an exception that nothing handled.",
    "The requests that it was serving end with this error instead of waiting for ever. One whose "
    "exception the model awaits or inspects is not reported.",
)
SENDER_DROPPED = Code(
    "sender_dropped",
    "error",
    "INTERNAL",
    "A response sender was dropped without the FINAL flag.",
    "Nothing refers to the sender any more, so the request could never end, and it is ended with "
    "this error. Look for an early `return` or `break`, and send FINAL in a `finally` block.",
)
SEND_AFTER_FINAL = Code(
    "send_after_final",
    "error",
    "INTERNAL",
    "A model used a sender after the FINAL flag.",
    "The client has already been told that the request is complete, so it sees a short stream and "
    "no error. `send` raises in the model.",
)
TOO_MANY_RESPONSES = Code(
    "too_many_responses",
    "error",
    "INTERNAL",
    "A model that is not decoupled sent more than one response.",
    "Streaming needs `model_transaction_policy { decoupled: true }` in the config.",
)
NO_RESPONSE = Code(
    "no_response",
    "error",
    "INTERNAL",
    "A model that is not decoupled ended a request without a response.",
    "It sent the FINAL flag alone. Only a decoupled model may answer with an empty stream.",
)
BAD_EXECUTE_RETURN = Code(
    "bad_execute_return",
    "error",
    "INTERNAL",
    "`execute` returned the wrong thing.",
    "An ordinary model returns a list with one `InferenceResponse` for each request, in order; "
    "under dynamic batching there are several. A decoupled model returns None, and answers "
    "through its senders.",
)
BLS_ERROR_IGNORED = Code(
    "bls_error_ignored",
    "warning",
    "INTERNAL",
    "A model dropped the response of a failed call without looking at its error.",
    "`exec` and `async_exec` do not raise. They return a response with an error and no tensors, "
    "which tends to surface later as an error about None.",
)
BLS_DEADLOCK = Code(
    "bls_deadlock",
    "error",
    "INTERNAL",
    "A call to another model could only be served by instances that are waiting for it.",
    "A model that calls itself, directly or through others, needs a free instance. The call fails "
    "at once, because that wait could never end.",
)
BLS_TOO_DEEP = Code(
    "bls_too_deep",
    "error",
    "INTERNAL",
    "Calls from model to model nest deeper than `--max-call-depth`.",
    "Async models can call one another without end and without deadlock. Ensemble steps count "
    "towards the depth too.",
)
READER_TOO_SLOW = Code(
    "reader_too_slow",
    "error",
    "UNAVAILABLE",
    "A stream's reader fell too far behind a model that could not wait for it.",
    "`send` waits for a slow reader only on a thread that serves that request alone. On an event "
    "loop or a shared thread, responses are buffered up to `--max-stream-buffer-bytes`, and then "
    "that one request fails.",
)

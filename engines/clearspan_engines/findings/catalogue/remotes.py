"""Faults of the other servers that a gateway relies on."""

from ..finding import Code

REMOTE_UNAVAILABLE = Code(
    "remote_unavailable",
    "error",
    "UNAVAILABLE",
    "No endpoint of a remote model is ready.",
    "The finding says what is wrong with each: its name does not resolve, it cannot be reached, "
    "or it does not serve the model. The request never started, so it is safe to send again. "
    "While other endpoints serve, the loss of one is a warning.",
)
REMOTE_LOST = Code(
    "remote_lost",
    "error",
    "UNAVAILABLE",
    "The connection to a remote server broke while it had the request.",
    "The request may have run there, so it is not tried on another endpoint.",
)
REMOTE_ERROR = Code(
    "remote_error",
    "error",
    "INTERNAL",
    "A remote server answered with an error, or with tensors that are not whole.",
    "The client gets the remote's status and message. If the remote is a clearspan, the finding "
    "keeps its code in place of this one, and `remote_span_id` names its trace there.",
)
CACHE_UNAVAILABLE = Code(
    "cache_unavailable",
    "warning",
    "UNAVAILABLE",
    "The Redis server behind the response cache does not answer.",
    "Every request counts as a miss and runs as usual. The cache is tried again each second.",
)

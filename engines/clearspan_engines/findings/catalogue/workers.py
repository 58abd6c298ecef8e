"""Faults in loading a model, in its worker processes, and in the server itself."""

from ..finding import Code

LOAD_FAILED = Code(
    "load_failed",
    "error",
    "INTERNAL",
    "A model raised while it was being imported, configured, initialized or warmed up.",
    "The finding gives the exception, the root of its chain, and the model's line.",
)
FINALIZE_FAILED = Code(
    "finalize_failed",
    "error",
    "INTERNAL",
    "A model's `finalize` raised an exception in a test.",
    "`clearspan.testing.load_model` reports it. A server only logs the exception, since the model "
    "is being unloaded anyway.",
)
STEP_UNAVAILABLE = Code(
    "step_unavailable",
    "error",
    "INTERNAL",
    "An ensemble cannot load because one of its steps did not.",
    "The finding follows nested ensembles down to the model that failed, and repeats its cause.",
)
WORKER_CRASHED = Code(
    "worker_crashed",
    "error",
    "INTERNAL",
    "A worker process died.",
    "The finding gives the signal or exit status and, for a crash in native code, the Python "
    "line. Requests that it had begun fail, the others run again, and the worker is restarted. "
    "SIGKILL usually comes from the kernel's out-of-memory killer. Instances that share weights "
    "are restarted together, and the requests of those that were not to blame run again. With "
    "`--frontends`, a worker that has no file descriptor left for a large input is restarted too.",
)
WORKER_HUNG = Code(
    "worker_hung",
    "error",
    "UNAVAILABLE",
    "A worker was stuck on requests that nobody was waiting for, and was replaced.",
    "That happens only when every request that it had begun was given up, and it has made no "
    "progress for `--abandon-secs`. A worker that computes, reads or writes, or waits for a CPU, "
    "gets ten times as long, and the time grows after each replacement that may have cut real work "
    "short. A model can set its own time with the config parameter `CLEARSPAN_ABANDON_SECS`. A "
    "slow worker with a patient client is never replaced.",
)
FRONTEND_EXITED = Code(
    "frontend_exited",
    "error",
    "UNAVAILABLE",
    "One of the processes of `--frontends` died, or stopped responding and was killed.",
    "Its connections are lost and their requests are cancelled. The other front ends, the models "
    "and open sequences go on, and the process is replaced. SIGKILL usually comes from the "
    "kernel's out-of-memory killer.",
)
VALUE_UNENCODABLE = Code(
    "value_unencodable",
    "error",
    "INTERNAL",
    "A value could not be sent between the server and a worker.",
    "The cause is text with a lone surrogate, an integer over 64 bits, an unsupported type, or a "
    "message of 4 GiB or more. Only the request that holds the value fails.",
)
RESCHEDULE_REFUSED = Code(
    "reschedule_refused",
    "error",
    "INTERNAL",
    "A model asked for a request to be queued again, but its config does not allow that.",
    "`set_release_flags` with RESCHEDULE needs `sequence_batching { iterative_sequence: true }`.",
)
STALL = Code(
    "stall",
    "warning",
    "INTERNAL",
    "A model has made no progress for `--stall-secs`.",
    "The finding names the line that it is on. Each response is progress, and waiting for a "
    "reader or for another model is not a stall. A load makes progress while it reaches new lines "
    "or moves data, and one that only computes gets ten times as long. Nothing is interrupted.",
)
MEMORY_GROWTH = Code(
    "memory_growth",
    "warning",
    "INTERNAL",
    "A worker's memory keeps growing with the requests that it serves.",
    "Something is kept for each request, often in a list or an unbounded cache. Memory that grows "
    "once, as when weights load on first use, is not flagged.",
)
FLAG_IGNORED = Code(
    "flag_ignored",
    "warning",
    "UNSUPPORTED",
    "A flag has no effect here. It is one of tritonserver's, or a `--mute` of an unknown model.",
    "The server starts without it. A flag that would weaken security if it were ignored stops "
    "the server instead.",
)
STORE_DEGRADED = Code(
    "store_degraded",
    "warning",
    "INTERNAL",
    "The trace store in the state directory cannot be used.",
    "Serving goes on. New traces stay in memory, where they can be read, and are written once the "
    "store works again. A damaged file is set aside as `traces.sqlite.damaged`, and a new one is "
    "begun. A file from a newer clearspan is left as it is.",
)
STORE_RECOVERED = Code(
    "store_recovered",
    "info",
    "INTERNAL",
    "The trace store works again.",
    "It follows `store_degraded`. The traces that waited in memory are now being written.",
)
REDIS_UNAVAILABLE = Code(
    "redis_unavailable",
    "warning",
    "UNAVAILABLE",
    "The Redis that `--redis-url` names cannot be used.",
    "Serving and local tracing go on, but a server cannot explain another's requests. It tries "
    "again by itself, and then sends the traces that waited in memory.",
)
REDIS_RECOVERED = Code(
    "redis_recovered",
    "info",
    "UNAVAILABLE",
    "Redis works again.",
    "It follows `redis_unavailable`. The traces that waited in memory are now being sent.",
)
INTERNAL_ERROR = Code(
    "internal_error",
    "error",
    "INTERNAL",
    "clearspan itself failed.",
    "This is a bug in clearspan, not in the model or the request. The trace has the traceback.",
)

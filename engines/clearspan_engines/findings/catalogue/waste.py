"""Time and memory that a service keeps wasting, though every request succeeds."""

from ..finding import Code

BATCHES_SPLIT_BY_SHAPE = Code(
    "batches_split_by_shape",
    "warning",
    "INTERNAL",
    "Requests wait together but run one by one, because their shapes differ.",
    "Only requests with the same inputs and shapes share a batch. This is reported, at most once a "
    "minute, when 30 of 50 requests in a row ran alone although their batch had room for another "
    "that was waiting. The parameter `CLEARSPAN_PAD` pads them into one batch. A Python model can "
    "also take unequal shapes with `allow_ragged_batch`, and so can an ONNX or PyTorch model that "
    "was made for a flattened input and a `batch_input`.",
)
BATCH_DELAY_WASTED = Code(
    "batch_delay_wasted",
    "warning",
    "INTERNAL",
    "Requests spend most of their time waiting for batches that do not fill.",
    "This is reported, at most once a minute, when 90 of 100 batches sat out the whole of "
    "`max_queue_delay_microseconds` beside a free instance. Each must have waited 5 ms, and twice "
    "as long as its requests could have taken if they had run one by one.",
)
SEQUENCE_SLOTS_FULL = Code(
    "sequence_slots_full",
    "warning",
    "INTERNAL",
    "A sequence cannot start, because other sequences hold every slot.",
    "A sequence keeps its slot until it ends, or has been idle for "
    "`max_sequence_idle_microseconds`. Each instance has `max_batch_size` slots or, under the "
    "Oldest strategy, `max_candidate_sequences`. This is reported, at most once a minute, while a "
    "sequence that has waited for 2 s is still waiting.",
)
LARGE_JSON_TENSOR = Code(
    "large_json_tensor",
    "warning",
    "INTERNAL",
    "Large tensors travel as JSON, and converting them takes much of each request's time.",
    "This is reported, on one request a minute, when three requests in a row among those with "
    "50,000 or more numbers in JSON each spent at least 5 ms, and a fifth of their time in the "
    "server, on that conversion. The client pays about as much again. Binary tensors need no "
    "conversion.",
)
SLOW_FIRST_REQUEST = Code(
    "slow_first_request",
    "warning",
    "INTERNAL",
    "A model that has no `model_warmup` ran its first request far more slowly than later ones.",
    "Libraries compile, allocate and load on first use, so a client pays for that after every "
    "deploy. This is reported once for each load, if the first request ran 1 s longer than, and 5 "
    "times as long as, three or more later ones that were at least two thirds of its size. Time "
    "spent waiting in a queue, for a CPU or for another model does not count.",
)
CPU_OVERSUBSCRIBED = Code(
    "cpu_oversubscribed",
    "warning",
    "INTERNAL",
    "The models keep more threads busy than there are cores, so the threads wait for each other.",
    "BLAS, OpenMP, ONNX Runtime and PyTorch each size their thread pool for the whole machine, in "
    "every instance. This is reported, at most once a minute, when for 2 s the workers use more "
    "than half of the CPU that their affinity and cgroup quota allow, and average 1.5 runnable "
    "threads for each core. If no worker has several busy threads, it takes more than 2 for each "
    "core.",
)
SHARED_MEMORY_OVERLAP = Code(
    "shared_memory_overlap",
    "warning",
    "INTERNAL",
    "An output was given bytes of shared memory that another tensor is still using.",
    "The other tensor is an output of the same request, or an input or output of another request "
    "that has not been answered. Both requests succeed, but a client may read the wrong one's "
    "data. Regions that are registered on one key count as the same memory. This is reported on "
    "one request a minute for each model and tensor.",
)

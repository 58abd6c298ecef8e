"""Faults of the device that a model runs on."""

from ..finding import Code

OUT_OF_MEMORY = Code(
    "out_of_memory",
    "error",
    "INTERNAL",
    "A model could not allocate memory, on a GPU or on the host.",
    "The finding gives the shapes of the batch that was running, which show whether one large "
    "request or many small ones did it. That batch fails, and the model goes on serving.",
)
MODEL_MEMORY_EXCEEDED = Code(
    "model_memory_exceeded",
    "warning",
    "INTERNAL",
    "The models that are in use hold more memory than `--max-model-memory-bytes`.",
    "A model is never evicted while it has open requests or sequences, is a step of one that has, "
    "is named by `--load-model`, or is the most recently used. They go on serving. This is "
    "reported each time that the limit is passed.",
)
CUDA_CONTEXT_LOST = Code(
    "cuda_context_lost",
    "error",
    "INTERNAL",
    "A GPU kernel failed in a way that its process cannot recover from.",
    "After an illegal memory access or a device-side assert, every later CUDA call in the process "
    "fails too, so the worker is replaced. Requests that it had begun fail, and the others run "
    "again. Kernels run asynchronously: CUDA_LAUNCH_BLOCKING=1 makes the guilty line the one that "
    "raises.",
)
CPU_FALLBACK = Code(
    "cpu_fallback",
    "warning",
    "INTERNAL",
    "A model was placed on a GPU, but its library cannot use it as the config asks.",
    "Usually the CPU build of the library is installed, or CUDA, cuDNN or TensorRT is missing. "
    "The model runs on what is left, more slowly. With `--require-gpu`, a model that would run on "
    "the CPU does not load.",
)

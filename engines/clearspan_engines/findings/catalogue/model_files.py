"""Faults of ONNX and PyTorch models: in the file beside its config, and in how it runs."""

from ..finding import Code

TENSOR_MISBOUND = Code(
    "tensor_misbound",
    "warning",
    "INTERNAL",
    "A tensor is bound to one argument or result of `forward`, but is named after another.",
    "PyTorch tensors are matched by the number in `NAME__INDEX`, or else by the config's order, "
    "unless every input has exactly an argument's name. Tensors of one type and shape can then "
    "trade places with no error. Names such as `INPUT__0` say nothing, and are not flagged.",
)
TRAINING_MODE = Code(
    "training_mode",
    "warning",
    "INTERNAL",
    "A model's file has dropout or batch normalization fixed in training mode.",
    "Dropout then makes answers random, and batch normalization makes them depend on the other "
    "rows of the batch. Tracing and exporting record the mode, so `eval()` at load cannot undo it. "
    "A scripted module that reads `self.training` is put right at load, and is not flagged.",
)
BATCH_SIZE_FIXED = Code(
    "batch_size_fixed",
    "warning",
    "INTERNAL",
    "A model's config allows batches, but a shape in its file fits only one batch size.",
    "An export records the example's batch size, usually 1, in an input or in the target of a "
    "reshape. A test with one row passes, and larger batches fail or mix their rows.",
)
BATCHING_FAILED = Code(
    "batching_failed",
    "warning",
    "INTERNAL",
    "A batch failed, but each of its requests then succeeded alone.",
    "Clients get their answers, but the model cannot run the batches that its config allows, so "
    "each costs a wait and a wasted run. The finding gives the batch's error. A worker reports it "
    "at most once a minute.",
)
BATCH_RERUN = Code(
    "batch_rerun",
    "warning",
    "INTERNAL",
    "A bad request failed its batch, so the others in it were run again one by one.",
    "They got their answers, but late. The bad request has an error of its own. A worker reports "
    "this at most once a minute.",
)
ARENA_GROWTH = Code(
    "arena_growth",
    "warning",
    "INTERNAL",
    "An ONNX model's memory steps up with its largest input, and is not given back.",
    "This is not a leak: ONNX Runtime's arena keeps what the largest run needed, to reuse it. It "
    "is flagged from 150 MiB and half of the memory after the first run, or from 1 GiB if only the "
    "number of rows has grown, and again at each doubling. Only host memory is watched.",
)

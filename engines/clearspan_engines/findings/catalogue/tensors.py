"""Faults in the tensors that a model produces."""

from ..finding import Code

SHAPE_MISMATCH = Code(
    "shape_mismatch",
    "error",
    "INVALID_ARG",
    "A tensor's shape is not the one that the config declares.",
    "The finding blames the model that produced the tensor. It is a warning while the tensor can "
    "still be delivered, as Triton would deliver it, and an error once a later step cannot take "
    "it. A model with `max_batch_size` above 0 must keep the batch dimension on every output.",
)
DTYPE_MISMATCH = Code(
    "dtype_mismatch",
    "error",
    "INVALID_ARG",
    "A tensor's datatype is not the one that the config declares.",
    "numpy widens in silence: dividing integers gives float64, and a list of Python integers "
    "gives int64. The tensor is delivered with its real type and a warning, unless a later step "
    "needs the declared type, which is an error.",
)
BYTE_SIZE_MISMATCH = Code(
    "byte_size_mismatch",
    "error",
    "INVALID_ARG",
    "A tensor holds more or fewer bytes than its declared type and shape need.",
    "The finding gives both sizes and names whoever produced the tensor: the client, or an "
    "earlier step. Zero bytes usually come from a filter or slice that matched nothing.",
)
BATCH_ROWS_MISMATCH = Code(
    "batch_rows_mismatch",
    "error",
    "INVALID_ARG",
    "Tensors of one request disagree on the number of rows.",
    "With `max_batch_size` above 0, the first dimension of every input and output is the "
    "request's number of rows. An output with other rows is a warning, and an error once a later "
    "step gets it beside a tensor that has the right number.",
)
TRIM_FAILED = Code(
    "trim_failed",
    "error",
    "INTERNAL",
    "An output of `CLEARSPAN_TRIM` is shorter than the padded input, or has another rank.",
    "Its shape does not show which part belongs to the request, so cutting it could deliver "
    "padding. This happens when a model shortens its input, as a strided convolution does. ONNX "
    "and PyTorch models then run the batch's requests one by one, and report `batching_failed`.",
)
OUTPUT_MISSING = Code(
    "output_missing",
    "error",
    "INTERNAL",
    "A model left out an output that a later step requires, or that the client asked for.",
    "An output that a response leaves out is absent. A step whose input is `optional` runs "
    "without it; any other cannot run. A client gets the rest of the response, and the finding "
    "is a warning. To say that there is nothing, send a tensor with zero elements.",
)
OUTPUT_UNDECLARED = Code(
    "output_undeclared",
    "warning",
    "INTERNAL",
    "A model sent an output that its config lacks, and left out one that it has.",
    "Outputs that the config does not declare are dropped, so a misspelt name gives the client a "
    "success without the tensor.",
)
OUTPUT_DUPLICATED = Code(
    "output_duplicated",
    "warning",
    "INTERNAL",
    "One response holds several tensors with the same name.",
    "As in Triton, the first is delivered and the others are dropped. Several results need one "
    "joined tensor, an output each, or a response each from a decoupled model.",
)
OBJECT_AS_TEXT = Code(
    "object_as_text",
    "warning",
    "INTERNAL",
    "A BYTES tensor holds a Python object, which is sent as its printed form.",
    "As in Triton, an element that is not bytes goes through `str`. For a dict or a list that is "
    "not JSON, for None it is the word, and for a large array most values are left out. Calling "
    "`str` on bytes is reported too. Numbers, and classes that define `__str__`, are not.",
)
OUTPUT_UNENCODABLE = Code(
    "output_unencodable",
    "error",
    "INVALID_ARG",
    "An output cannot be written in the form that the client asked for.",
    "JSON strings hold only UTF-8 text, so other bytes need binary outputs or gRPC. "
    "Classification needs a numeric tensor.",
)
LABELS_MISMATCH = Code(
    "labels_mismatch",
    "warning",
    "INTERNAL",
    "An output is classified, but its label file does not have a line for each of its values.",
    "Classification names a score by its position, so the labels are shifted or meaningless. This "
    "is reported, at most once a minute, if the file has too many lines, or exactly one too few.",
)
BYTES_TRUNCATED = Code(
    "bytes_truncated",
    "warning",
    "INTERNAL",
    "Binary data lost its trailing zero bytes in a fixed-width numpy array.",
    "numpy's `S` dtype pads with zero bytes and strips them on reading, so it cannot hold data "
    "that ends in one. An array with `dtype=object` keeps every byte.",
)
NAN_OUTPUT = Code(
    "nan_output",
    "warning",
    "INTERNAL",
    "A model produced NaN from inputs that had none.",
    "Only the first step at which NaN appears is blamed, even if a later step hides it, as argmax "
    "does. Infinities are not reported, because masks use them on purpose.",
)
CONSTANT_OUTPUT = Code(
    "constant_output",
    "warning",
    "INTERNAL",
    "A model's floating-point outputs were identical for many different inputs.",
    "Inputs on the wrong scale saturate a network, so the finding gives their range, except under "
    "`--redact`. It takes 150 sampled calls in a row, or 5,000 if the answer looks like a label or "
    "like no detections. A model that repeated an answer and then gave another is not reported, "
    "and nor are streams and sequences.",
)
RUNAWAY_GROWTH = Code(
    "runaway_growth",
    "warning",
    "INTERNAL",
    "A streamed tensor grows faster than linearly from one response to the next.",
    "The usual cause is a buffer that is appended to itself, or a cumulative result that is "
    "accumulated again. Text that gains a token with each response is linear, and is not flagged.",
)
RESPONSE_TOO_LARGE = Code(
    "response_too_large",
    "error",
    "INTERNAL",
    "A response passed a size limit, so its request was ended.",
    "`--max-response-bytes` bounds any one response, and the lower `--max-runaway-bytes` a tensor "
    "that is still growing after `runaway_growth`. `send` raises, which stops the model's loop "
    "before memory runs out. Other requests go on.",
)

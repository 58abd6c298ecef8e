"""Faults that can be known from a repository's files."""

from ..finding import Code

CONFIG_SYNTAX = Code(
    "config_syntax",
    "error",
    "INVALID_ARG",
    "A config cannot be read.",
    "config.pbtxt is protobuf text, and the config of a load request is JSON. The finding gives "
    "the line and column, and for an unknown field or value the nearest valid one. Types are "
    "spelled `TYPE_FP32` and `TYPE_STRING` in a config, though the protocol says FP32 and BYTES.",
)
CONFIG_TEMPLATE = Code(
    "config_template",
    "error",
    "INVALID_ARG",
    "A config is a template that was never filled in.",
    "Nothing expands `${name}` or `$NAME` in a config: the project that it came from has a script "
    "for that. A placeholder inside a parameter's string is only a warning, because the model "
    "loads and is given that text as it stands.",
)
CONFIG_MISSING = Code(
    "config_missing",
    "error",
    "INVALID_ARG",
    "A model has no config.pbtxt, and nothing can take its place.",
    "An ONNX model, or a Python model with `auto_complete_config`, can do without a config unless "
    "auto-complete is switched off. Every other model needs one beside its version folders.",
)
CONFIG_INVALID = Code(
    "config_invalid",
    "error",
    "INVALID_ARG",
    "A config can be read, but a setting is missing, out of range or at odds with another.",
    "The finding points at the setting and says what it may be. Where it is an error, Triton "
    "refuses the same setting.",
)
SETTING_IGNORED = Code(
    "setting_ignored",
    "warning",
    "UNSUPPORTED",
    "A config has a setting that has no effect here.",
    "The model loads without it. Settings that only tune speed, such as `optimization`, are "
    "accepted without a finding.",
)
OUTPUT_NOT_TRIMMED = Code(
    "output_not_trimmed",
    "warning",
    "INVALID_ARG",
    "A model pads its inputs, but an output has a variable dimension that is not cut back.",
    "If that dimension follows a padded input's, a client gets an answer whose length depends on "
    "the other requests of its batch. List the output in `CLEARSPAN_TRIM`. If it does not, as "
    "with a list of detections, mute this warning for that output.",
)
ENGINE_UNSUPPORTED = Code(
    "engine_unsupported",
    "error",
    "UNSUPPORTED",
    "A model needs a backend that clearspan does not have.",
    "Only that model, and the ensembles that use it, fail to load. The model can stay on a Triton "
    'server, behind `backend: "remote"`. Most can also be exported to ONNX, or run from a Python '
    "model.",
)
VERSION_MISSING = Code(
    "version_missing",
    "error",
    "NOT_FOUND",
    "A model has no version folder that its version policy can serve.",
    "A model's files belong in a numbered folder, as in `NAME/1/model.py`. A number with leading "
    "zeros does not count. It is a warning when a policy lists some versions that exist and some "
    "that do not. An ensemble needs no version folder.",
)
FILE_MISSING = Code(
    "file_missing",
    "error",
    "NOT_FOUND",
    "A file that a model needs is not there.",
    "The model file is looked for in each served version folder, labels beside config.pbtxt, "
    "warm-up data in `warmup/` and initial state in `initial_state/`. Symbolic links are followed, "
    "so their targets must exist where the server runs.",
)
FILE_INVALID = Code(
    "file_invalid",
    "error",
    "INVALID_ARG",
    "A file that a model needs is there, but cannot be used.",
    "It is unreadable, too short for its tensor, not valid Python, or a Git LFS pointer whose "
    "content was never fetched.",
)
GPU_MISSING = Code(
    "gpu_missing",
    "warning",
    "UNAVAILABLE",
    "A config asks for a GPU that this machine does not have.",
    "With no GPU at all, the instances run on the CPU, so that a repository can be tried on a "
    "laptop. If the driver fails, the finding says how, for every model that is not KIND_CPU. "
    "Under `--require-gpu`, no such model loads without a GPU. Naming an absent GPU on a machine "
    "that has others is always an error. `clearspan doctor` checks the driver and the devices.",
)
MODEL_DUPLICATED = Code(
    "model_duplicated",
    "error",
    "INVALID_ARG",
    "Several repositories hold a model of the same name.",
    "Requests name only the model, so none of the folders is loaded.",
)
STEP_MISSING = Code(
    "step_missing",
    "error",
    "NOT_FOUND",
    "An ensemble step names a model or a version that is not served.",
    "A step without `model_version` asks for version 0, not for the latest. The latest is "
    "`model_version: -1`.",
)
ENSEMBLE_WIRING = Code(
    "ensemble_wiring",
    "error",
    "INVALID_ARG",
    "An ensemble's steps do not connect.",
    "In `input_map` and `output_map`, the key is the name that the step's model uses, and the "
    "value is the ensemble's name for the tensor. Each tensor needs exactly one writer, unless "
    "conditions let only one of its writers run. Each input that is not optional needs a tensor. "
    "A tensor that nothing reads is only a warning.",
)
ENSEMBLE_CONDITION = Code(
    "ensemble_condition",
    "error",
    "INVALID_ARG",
    "The condition of an ensemble's step cannot be decided.",
    "The parameter `CLEARSPAN_WHEN:MODEL` names a step's model. Its value is `TENSOR` or "
    "`!TENSOR`, a BOOL tensor with one element. A step runs for a whole request, so a batch of "
    "several rows cannot have a condition for each row. A step that no branch runs is a warning.",
)
OUTPUT_UNSET = Code(
    "output_unset",
    "warning",
    "INVALID_ARG",
    "On some branch of an ensemble, no step makes one of its outputs.",
    "Responses on that branch lack the output, even if the client names it. If that is meant, add "
    "`output_unset:OUTPUT` to the ensemble's parameter `CLEARSPAN_MUTE`.",
)
ENSEMBLE_BATCH = Code(
    "ensemble_batch",
    "error",
    "INVALID_ARG",
    "An ensemble accepts larger batches than one of its steps.",
    "An ensemble never splits a request, so each step that batches needs a `max_batch_size` of at "
    "least the ensemble's.",
)
ENSEMBLE_CYCLE = Code(
    "ensemble_cycle",
    "error",
    "INVALID_ARG",
    "Steps wait for each other's outputs, or ensembles contain each other.",
    "An ensemble cannot loop. A Python model that calls other models (BLS) can.",
)
ENSEMBLE_STREAMS = Code(
    "ensemble_streams",
    "error",
    "INVALID_ARG",
    "Two independent streams meet at one ensemble step.",
    "Nothing says which response of one decoupled step belongs with which of the other. Such "
    "streams may meet only at the ensemble's outputs. A stream may be joined with any tensor that "
    "was made before it began.",
)

"""Checks the settings of the dynamic batcher, the sequence batcher, the cache and warm-up."""

from collections.abc import Iterator

from clearspan_engines.findings.catalogue.configs import CONFIG_INVALID
from clearspan_engines.findings.finding import Finding, name_list
from clearspan_engines.protocol.signature import fits

from ...batching.controls import FLAG_FIELDS
from ..config.schema import FieldPath, Message, ModelConfig, type_name
from ..model_source import ModelSource

# Each item is the field at fault, a problem that completes "model `name` ...", and a hint.
_Problems = Iterator[tuple[FieldPath, str, str]]

_CORRELATION_TYPES = ("TYPE_UINT64", "TYPE_INT64", "TYPE_UINT32", "TYPE_INT32", "TYPE_STRING")


def check_scheduling(source: ModelSource) -> Iterator[Finding]:
    config = source.config
    for path, problem, hint in (
        *_batch_sizes(source),
        *_priorities(config.dynamic_batching),
        *_controls(config.sequence_batching),
        *_states(config.sequence_batching),
        *_cache(config),
        *_warmup(source),
    ):
        yield source.finding(CONFIG_INVALID, path, f"model `{source.name}` {problem}", hint)
    # These are only warnings, because Triton loads such a model and serves the others beside it.
    for path, problem, hint in _untyped_states(config.sequence_batching):
        message = f"model `{source.name}` {problem}"
        yield source.finding(CONFIG_INVALID, path, message, hint, severity="warning")


def _batch_sizes(source: ModelSource) -> _Problems:
    config, limit = source.config, source.config.max_batch_size
    if limit < 0:
        yield ("max_batch_size",), f"has max_batch_size {limit}", "write 0 for no batching, or more"
        return
    oldest = config.sequence_batching.oldest
    for path, batcher in (
        (("dynamic_batching",), config.dynamic_batching),
        (("sequence_batching", "oldest"), oldest),
    ):
        field, sizes = (*path, "preferred_batch_size"), list(batcher.preferred_batch_size)
        if sizes and min(sizes) < 1:
            yield field, f"has the preferred_batch_size {min(sizes)}", "each must be at least 1"
        elif sizes and max(sizes) > limit and not (source.provisional and limit == 0):
            problem = f"has the preferred_batch_size {max(sizes)}, above its max_batch_size {limit}"
            yield field, problem, f"raise `max_batch_size` to {max(sizes)}, or remove that size"
    if oldest.max_candidate_sequences < 0:
        problem = f"has max_candidate_sequences {oldest.max_candidate_sequences}"
        yield ("sequence_batching", "oldest", "max_candidate_sequences"), problem, "write 1 or more"
    share = config.sequence_batching.direct.minimum_slot_utilization
    if not 0 <= share <= 1:
        field = ("sequence_batching", "direct", "minimum_slot_utilization")
        yield field, f"has minimum_slot_utilization {share:g}", "write a fraction from 0 to 1"


def _priorities(batcher: Message) -> _Problems:
    path, levels = ("dynamic_batching",), batcher.priority_levels
    if levels:
        in_range = f"write a level from 1 (the most urgent) to {levels}"
        if not 1 <= batcher.default_priority_level <= levels:
            level = batcher.default_priority_level
            default = f"default_priority_level {level}" if level else "no default_priority_level"
            problem = f"has {levels} priority_levels, but {default}"
            yield (*path, "default_priority_level"), problem, in_range
        for level in sorted(batcher.priority_queue_policy):
            if not 1 <= level <= levels:
                problem = f"has {levels} priority_levels, but a queue policy for level {level}"
                yield (*path, "priority_queue_policy", level), problem, in_range
    if not batcher.preserve_ordering:
        return
    field = (*path, "preserve_ordering")
    if levels > 1:
        problem = f"has preserve_ordering, but its {levels} priority_levels reorder requests"
        yield field, problem, "remove one of the two settings"
    policies = [batcher.default_queue_policy, *batcher.priority_queue_policy.values()]
    if any(p.default_timeout_microseconds and p.timeout_action == p.DELAY for p in policies):
        problem = "has preserve_ordering, but `timeout_action: DELAY` reorders requests"
        yield field, problem, "use `timeout_action: REJECT`, or remove `preserve_ordering`"


def _controls(batcher: Message) -> _Problems:
    names: set[str] = set()
    kinds: set[str] = set()
    for index, tensor in enumerate(batcher.control_input):
        path = ("sequence_batching", "control_input", index)
        if not tensor.name:
            yield path, "has a control_input with no name", 'add `name: "..."`'
        elif tensor.name in names:
            yield path, f"has two control inputs named `{tensor.name}`", "rename one of them"
        names.add(tensor.name)
        for position, control in enumerate(tensor.control):
            here, kind = (*path, "control", position), control.Kind.Name(control.kind)
            if kind in kinds:
                yield here, f"has two controls of kind {kind}", "keep one, or correct its `kind`"
            kinds.add(kind)
            flags = [getattr(control, name) for name in FLAG_FIELDS if getattr(control, name)]
            if kind != "CONTROL_SEQUENCE_CORRID":
                if [len(values) for values in flags] != [2]:
                    problem = f"does not give control `{tensor.name}` one false and one true value"
                    yield here, problem, f"set one of {name_list(FLAG_FIELDS)} to two values"
            elif flags:
                problem = f"gives false and true values to `{tensor.name}`, a sequence id"
                yield here, problem, "give it a `data_type` only"
            elif (given := type_name(control.data_type)) not in _CORRELATION_TYPES:
                given = given if control.data_type else "no data_type"
                problem = f"has {given} for `{tensor.name}`, a sequence id"
                yield here, problem, f"set `data_type` to one of {name_list(_CORRELATION_TYPES)}"


def _states(batcher: Message) -> _Problems:
    initialised: set[str] = set()
    for index, state in enumerate(batcher.state):
        path = ("sequence_batching", "state", index)
        if len(state.initial_state) > 1:
            problem = f"has {len(state.initial_state)} initial states for `{state.input_name}`"
            yield (*path, "initial_state", 1), problem, "keep one of them"
        for initial in state.initial_state[:1]:
            here = (*path, "initial_state", 0)
            subject = f"has an initial_state for `{state.input_name}`"
            if state.input_name in initialised:
                yield here, f"{subject} twice", "give each state its own `input_name`"
            initialised.add(state.input_name)
            if not initial.name:
                yield here, f"{subject} with no name", 'add `name: "..."`'
            if initial.data_type != state.data_type or not state.data_type:
                types = f"{type_name(initial.data_type)}, and the state is "
                problem = f"{subject} that is {types}{type_name(state.data_type)}"
                yield (*here, "data_type"), problem, "give both the same, valid `data_type`"
            if min(initial.dims, default=0) < 0 or not fits(initial.dims, state.dims):
                dims = f"{list(initial.dims)}, and the state has {list(state.dims)}"
                hint = "give it fixed sizes that fit the state's"
                yield (*here, "dims"), f"{subject} with dims {dims}", hint
            if not initial.WhichOneof("state_data"):
                yield here, f"{subject} with no data", "add `zero_data: true` or a `data_file`"


def _untyped_states(batcher: Message) -> _Problems:
    for index, state in enumerate(batcher.state):
        if not state.data_type and not state.initial_state:
            problem = f"has no data_type for the state `{state.input_name}`, so its requests fail"
            hint = "add one, such as `data_type: TYPE_FP32`"
            yield ("sequence_batching", "state", index), problem, hint


def _cache(config: ModelConfig) -> _Problems:
    if not config.response_cache.enable:
        return
    path, hint = ("response_cache",), "remove `response_cache`"
    if config.HasField("sequence_batching"):
        yield path, "caches responses, but a sequence's responses depend on its history", hint
    elif config.model_transaction_policy.decoupled:
        yield path, "caches responses, but is decoupled, and streams are not cached", hint


def _warmup(source: ModelSource) -> _Problems:
    if not source.has_workers:
        return
    limit = source.config.max_batch_size
    for index, sample in enumerate(source.config.model_warmup):
        if sample.batch_size == 0:  # Warm-up skips such a sample.
            continue
        subject = f"has a warm-up sample `{sample.name}`"
        if sample.batch_size > max(limit, 1) and not (source.provisional and limit == 0):
            problem = f"{subject} of {sample.batch_size} rows, but max_batch_size {limit}"
            hint = f"lower its `batch_size` to {max(limit, 1)}"
            yield ("model_warmup", index, "batch_size"), problem, hint
        for name, tensor in sorted(sample.inputs.items()):
            path = ("model_warmup", index, "inputs", name)
            whose = f"{subject} whose input `{name}`"
            if not tensor.data_type:
                yield path, f"{whose} has no data_type", "add the input's `data_type`"
            if min(tensor.dims, default=0) < 0:
                hint = "write the sizes to warm up with, in place of -1"
                yield (*path, "dims"), f"{whose} has dims {list(tensor.dims)}", hint
            if not tensor.WhichOneof("input_data_type"):
                hint = "add `zero_data: true`, `random_data: true` or an `input_data_file`"
                yield path, f"{whose} has no data", hint

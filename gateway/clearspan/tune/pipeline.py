"""Finds the models that a model's captured requests pass through, and what each may change."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clearspan_engines.findings.finding import name_list

from ..replay.errors import ReplayError
from ..replay.traffic import CapturedTraffic
from ..repository import layout
from ..repository.gpus import find_gpus
from ..repository.model_source import ModelSource, ReadOptions
from ..repository.reader import read_model
from .knobs import Knobs, TunableModel

_THREAD_PARAMETERS = {"onnxruntime": "intra_op_thread_count", "pytorch": "INTRA_OP_THREAD_COUNT"}
# vLLM batches by itself, and each of its instances wants a whole GPU.
_TUNABLE_ENGINES = ("python", "onnx", "torch")


@dataclass(frozen=True)
class CapturedPipeline:
    """A model, and those below it. `callees` has the models that each one calls through BLS."""

    model: str
    version: str  # This is the version that clients used, or "" if it is no longer served.
    sources: dict[str, ModelSource]
    callees: dict[str, set[str]]

    @property
    def directories(self) -> dict[str, Path]:
        return {name: source.directory for name, source in self.sources.items()}

    def with_engine(self, *engines: str) -> list[str]:
        return [name for name, source in self.sources.items() if source.engine in engines]

    def editable(self, files: Mapping[str, Path]) -> list[str]:
        """List the models to tune. An edit to a config that is shared would change two models."""
        users = Counter(path.resolve() for path in files.values())
        names = self.with_engine(*_TUNABLE_ENGINES)
        return [name for name in names if users[files[name].resolve()] == 1]

    def notes(self) -> list[str]:
        """Say how the private server differs from the live one."""
        sources = self.sources.values()
        cached = [each.name for each in sources if each.config.response_cache.enable]
        off_gpu = [s.name for s in sources if any(f.code == "gpu_missing" for f in s.findings)]
        subjects = {
            "the response cache was off, since the load repeats its requests": cached,
            "there is no GPU here, so these ran on the CPU, and may need other settings": off_gpu,
            "vLLM and remote models are not tuned": self.with_engine("vllm", "remote"),
        }
        return [f"{words}: {name_list(names)}" for words, names in subjects.items() if names]


def find_pipeline(traffic: CapturedTraffic, repository: Path | None) -> CapturedPipeline:
    """Read the models where the captures say they are, or else in `repository`."""
    if repository is not None and not layout.is_folder(repository):
        raise ReplayError(f"--model-repository names {repository}, which is not a folder.")
    calls = traffic.latest_calls()
    options = ReadOptions(traffic.config_name, gpus=find_gpus())
    home = repository or Path(calls[traffic.model].directory).parent
    sources: dict[str, ModelSource] = {}
    waiting = [traffic.model, *calls]
    while waiting:
        if (name := waiting.pop(0)) in sources:
            continue
        is_placed = repository is None and name in calls
        given = Path(calls[name].directory) if is_placed else home / name
        # `git apply` takes no path with `..` or a link in it. A model's own link gives its name.
        directory = given.parent.resolve() / given.name
        if layout.is_folder(directory):
            sources[name] = read_model(directory, options)
            waiting += sources[name].step_names
        elif name == traffic.model or repository is None:
            raise ReplayError(
                f"Model `{name}` is not at {directory}. Give the folder that holds the models with "
                "--model-repository."
            )
    callees: dict[str, set[str]] = {}
    for request in (request for case in traffic.cases for request in case):
        for call in request.capture.calls_below(request.call):
            if call.callers and (caller := sources.get(call.callers[-1])) and caller.has_workers:
                callees.setdefault(caller.name, set()).add(call.model)
    version = calls[traffic.model].version
    is_served = version in map(str, sources[traffic.model].versions)
    return CapturedPipeline(traffic.model, version if is_served else "", sources, callees)


def tunable_model(config: dict[str, Any]) -> TunableModel:
    """Read the knobs from a config as the server gives it, after auto-complete."""
    groups = config["instance_group"]
    index = next((index for index, group in enumerate(groups) if not group["passive"]), 0)
    sequences = config.get("sequence_batching")
    path: tuple[str, ...] = ("dynamic_batching",)
    batcher = config.get("dynamic_batching", {})
    if sequences is not None:
        path = ("sequence_batching", "oldest" if "oldest" in sequences else "direct")
        batcher = sequences.get(path[1], {})
    preferred = tuple(batcher.get("preferred_batch_size", ()))
    is_on_cpu = groups[index]["kind"] == "KIND_CPU"
    parameter = _THREAD_PARAMETERS.get(config["backend"], "") if is_on_cpu else ""
    threads = config["parameters"].get(parameter, {}).get("string_value", "").strip()
    knobs = Knobs(
        instances=groups[index]["count"],
        dynamic_batching="dynamic_batching" in config,
        max_batch_size=config["max_batch_size"],
        preferred_batch_size=() if preferred == (config["max_batch_size"],) else preferred,
        queue_delay_us=batcher.get("max_queue_delay_microseconds", 0),
        threads=int(threads) if threads.isdecimal() else 0,
    )
    return TunableModel(
        config["name"],
        knobs,
        has_sequences=sequences is not None,
        is_decoupled=config.get("model_transaction_policy", {}).get("decoupled", False),
        thread_parameter=parameter,
        instance_group=index,
        batcher_path=path,
        needs_batcher=_has_queue_rules(config.get("dynamic_batching", {}))
        or "CLEARSPAN_PAD" in config.get("parameters", ()),
    )


def _has_queue_rules(batcher: dict[str, Any]) -> bool:
    rules = ("preserve_ordering", "priority_levels", "default_queue_policy")
    return any(batcher.get(rule) for rule in rules)
